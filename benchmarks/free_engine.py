"""An engine that costs next to nothing: it writes ready-made frames, once a step.

It shows the sidecar's own ceiling. It speaks just enough HTTP/2 for that, and checks nothing.
"""

import argparse
import asyncio
import struct
from dataclasses import dataclass, replace

import hpack
import uvloop
from google.protobuf.wrappers_pb2 import BytesValue

from sidecar.fake_engine import EngineOptions, control
from sidecar.openengine.http2 import multiplexer
from sidecar.openengine.v1 import generation_pb2 as pb
from sidecar.openengine.v1 import lifecycle_pb2
from tests.support.wire import GRPC_HEADERS, prefixed

TOKEN = 500
# A prompt's first token is how many tokens a message has, and its second a step's length in ms.
_OPTIONS = EngineOptions(max_seq_len=1 << 20, max_batch_size=4096, guided_backend="xgrammar")
_READY = lifecycle_pb2.HealthResponse(state=lifecycle_pb2.HEALTH_STATE_READY)
_CONTROL = {
    "GetServerInfo": control.server_info(_OPTIONS, "free"),
    "Health": _READY,
    "Abort": lifecycle_pb2.AbortResponse(),
}
_WINDOW_SETTING = 4


def _block(headers):
    return hpack.Encoder().encode([hpack.NeverIndexedHeaderTuple(*h) for h in headers], False)


_HEADERS, _OK = _block(GRPC_HEADERS), _block([("grpc-status", "0")])
_UNIMPLEMENTED = _block([*GRPC_HEADERS, ("grpc-status", "12")])


def _data(stream_id, message):
    return multiplexer.encode_frame(
        multiplexer.DATA, 0, stream_id, prefixed(message.SerializeToString())
    )


def _trailers(stream_id, block=_OK):
    return multiplexer.encode_frame(
        multiplexer.HEADERS, multiplexer.END_HEADERS | multiplexer.END_STREAM, stream_id, block
    )


def _token(top_n):
    """With `top_n` None, it has no logprob."""
    if top_n is None:
        return pb.TokenInfo(token_id=TOKEN)
    others = [{"token_id": TOKEN + n, "logprob": -1.5, "rank": n + 1} for n in range(top_n)]
    return pb.TokenInfo(token_id=TOKEN, logprob=-1.5, rank=1, candidates=others)


def _prompt_logprobs(request):
    if not request.response.return_prompt_logprobs:
        return b""
    one = pb.PromptOutput(tokens=[_token(request.response.prompt_candidates.top_n)])
    # Protobuf joins repeated fields, and BytesValue writes the length that they need.
    every = one.SerializeToString() * len(request.token_ids.ids)
    key = pb.GenerateResponse(prompt={}).SerializeToString()[:1]
    return prefixed(key + BytesValue(value=every).SerializeToString()[1:])


@dataclass
class _Answer:
    first: memoryview
    frame: bytes
    ending: bytes
    messages: int
    window: int


class _Connection(asyncio.Protocol):
    def connection_made(self, transport):
        self._transport, self._reader, self._decoder = (
            transport,
            multiplexer.FrameReader(),
            hpack.Decoder(),
        )
        self._preface, self._window, self._stream_window = len(multiplexer.PREFACE), 65535, 65535
        self._asked, self._answers, self._step_secs, self._timer = {}, {}, 0, None
        settings = struct.pack(">HI", _WINDOW_SETTING, 1 << 24)
        more = multiplexer.encode_frame(multiplexer.WINDOW_UPDATE, 0, 0, struct.pack(">I", 1 << 30))
        transport.write(multiplexer.encode_frame(multiplexer.SETTINGS, 0, 0, settings) + more)

    def connection_lost(self, error):
        self._answers.clear()

    def data_received(self, data):
        skipped = min(self._preface, len(data))
        self._preface -= skipped
        replies = [self._on_frame(*frame) for frame in self._reader.feed(data[skipped:])]
        self._transport.write(b"".join(filter(None, replies)))

    def _on_frame(self, kind, flags, stream_id, payload):
        if kind == multiplexer.SETTINGS and not flags:
            settings = dict(struct.iter_unpack(">HI", payload))
            self._stream_window = settings.get(_WINDOW_SETTING, self._stream_window)
            return multiplexer.encode_frame(kind, multiplexer.ACK, 0)
        if kind == multiplexer.PING and not flags:
            return multiplexer.encode_frame(kind, multiplexer.ACK, 0, payload)
        if kind == multiplexer.WINDOW_UPDATE and not stream_id:
            self._window += int.from_bytes(payload, "big")
        elif kind == multiplexer.WINDOW_UPDATE and stream_id in self._answers:
            self._answers[stream_id].window += int.from_bytes(payload, "big")
        elif kind == multiplexer.RST_STREAM:
            self._answers.pop(stream_id, None)
        elif kind == multiplexer.HEADERS:
            method = dict(self._decoder.decode(payload))[":path"].rpartition("/")[2]
            self._asked[stream_id] = method, bytearray()
        elif kind == multiplexer.DATA:
            self._asked[stream_id][1].extend(payload)
            if flags & multiplexer.END_STREAM:
                return self._answer(stream_id, *self._asked.pop(stream_id))
        return None

    def _answer(self, stream_id, method, body):
        start = multiplexer.encode_frame(
            multiplexer.HEADERS, multiplexer.END_HEADERS, stream_id, _HEADERS
        )
        if method in _CONTROL:
            reply = _data(stream_id, _CONTROL[method])
            self._window -= len(reply)
            return start + reply + _trailers(stream_id)
        if method != "Generate":
            return _trailers(stream_id, _UNIMPLEMENTED)
        request = pb.GenerateRequest.FromString(bytes(body[5:]))
        prompt, count = request.token_ids.ids, request.stopping.max_tokens
        # An agent's chat starts with its template's tokens, and leaves the pace as it is.
        is_agent = request.HasField("guided") and len(prompt) > 50_000
        at_once = 1 if is_agent else min(prompt[0], count)
        asked = request.response
        top_n = asked.output_candidates.top_n if asked.return_output_logprobs else None
        tokens = pb.TokenOutput(output_index=0, tokens=[_token(top_n)] * at_once)
        finish = pb.GenerationFinished(output_index=0, reason=pb.FINISH_REASON_LENGTH)
        usage = {"prompt_tokens": len(prompt), "completion_tokens": count}
        last = pb.GenerateResponse(request_id=request.request_id, finished=finish, usage=usage)
        frame = _data(stream_id, pb.GenerateResponse(request_id=request.request_id, token=tokens))
        ending = _data(stream_id, last) + _trailers(stream_id)
        self._answers[stream_id] = _Answer(
            memoryview(_prompt_logprobs(request)),
            frame,
            ending,
            count // at_once,
            self._stream_window,
        )
        if not (is_agent or request.request_id.startswith(("check-", "health-"))):
            self._step_secs = prompt[1] / 1000 if len(prompt) > 1 else 0
        self._timer = self._timer or asyncio.get_running_loop().call_soon(self._step)
        return start

    def _step(self):
        loop = asyncio.get_running_loop()
        pieces = []
        for stream_id, answer in list(self._answers.items()):
            while part := answer.first[
                : min(multiplexer.MAX_FRAME_BYTES, answer.window, self._window)
            ]:
                pieces += multiplexer.frame_head(multiplexer.DATA, 0, stream_id, len(part)), part
                answer.first = answer.first[len(part) :]
                answer.window -= len(part)
                self._window -= len(part)
            piece = answer.frame + answer.ending if answer.messages == 1 else answer.frame
            size = len(piece) - 9
            if size <= min(answer.window, self._window) and not answer.first:
                pieces.append(piece)
                answer.window -= size
                self._window -= size
                answer.messages -= 1
                if not answer.messages:
                    del self._answers[stream_id]
        self._transport.write(b"".join(pieces))
        self._timer = loop.call_later(self._step_secs, self._step) if self._answers else None


async def _serve(port, model):
    _CONTROL["GetModelInfo"] = control.model_info(replace(_OPTIONS, model=model))
    server = await asyncio.get_running_loop().create_server(_Connection, "127.0.0.1", port)
    await server.serve_forever()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("port", type=int)
    parser.add_argument("model")
    uvloop.run(_serve(**vars(parser.parse_args())))
