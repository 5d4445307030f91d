"""Holds a prefill's blocks until a decode engine claims them, or the transfer timeout passes.

A claim is one line on a TCP connection to the prefill process, and so is its answer.
"""

import asyncio
import base64
import hashlib
import json
import secrets
from collections import Counter
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass

from sidecar.fake_engine.options import EngineOptions
from sidecar.fake_engine.spec import Sample, Spec
from sidecar.openengine.v1 import kv_pb2


def content_digest(spec: Spec, options: EngineOptions) -> str:
    """Stands in for the tensors: a claim must be for the same tokens and media. The C++
    transceiver can look the blocks up in the prefix cache, so it needs the same salt too."""
    salt = spec.salt if options.transceiver == "cpp" else ""
    return hashlib.sha256(json.dumps([spec.prompt, salt, spec.media]).encode()).hexdigest()


def new_session(
    options: EngineOptions, number: int, port: int, rank: int, first: Sample
) -> kv_pb2.KvSessionRef:
    session = kv_pb2.KvSessionRef(session_id=str(number), transfer_backend="NIXL", dp_rank=rank)
    attributes = session.attributes_struct
    attributes.update({"first_gen_tokens": [first.token], "ctx_dp_rank": rank})
    if options.generation == "1.4":
        session.session_id = attributes["disagg_request_id"] = str(secrets.randbits(63))
    address = f"tcp://127.0.0.1:{port}"
    if options.transceiver == "cpp":
        attributes["opaque_state"] = base64.b64encode(address.encode()).decode()
    else:
        attributes["ctx_info_endpoint"] = address
        session.endpoints.add(host="127.0.0.1", port=port, protocol="tcp")
    if first.logprob is not None:
        entries = [[token, value, at] for at, (token, value) in enumerate(first.candidates, 1)]
        if entries and first.token not in dict(first.candidates):
            entries.append([first.token, first.logprob, first.rank])
        attributes["first_gen_log_probs"] = [entries or first.logprob]
    return session


def prefill_port(session: kv_pb2.KvSessionRef) -> int:
    """Only the port is read: fake engines find each other on loopback alone."""
    if session.endpoints:
        return session.endpoints[0].port
    address = base64.b64decode(session.attributes_struct.fields["opaque_state"].string_value)
    return int(address.rpartition(b":")[2])


def first_sample(session: kv_pb2.KvSessionRef, spec: Spec) -> Sample:
    attributes = session.attributes_struct.fields
    token = int(attributes["first_gen_tokens"].list_value.values[0].number_value)
    if spec.output_top_n is None or "first_gen_log_probs" not in attributes:
        return Sample(token)
    entry = attributes["first_gen_log_probs"].list_value.values[0]
    if not entry.HasField("list_value"):
        return Sample(token, entry.number_value)
    rows = [
        [cell.number_value for cell in row.list_value.values] for row in entry.list_value.values
    ]
    logprob, rank = next((value, int(at)) for which, value, at in rows if which == token)
    candidates = [(int(which), value) for which, value, _ in rows[: spec.output_top_n]]
    return Sample(token, logprob, rank, candidates)


class TransferFailed(Exception):
    pass


@dataclass
class _Held:
    digest: str
    free_blocks: Callable[[], None]
    expiry: asyncio.TimerHandle
    used: bool = False


class Transceiver:
    def __init__(self, options: EngineOptions) -> None:
        self.held: dict[str, _Held] = {}
        self.counts = Counter(issued=0, sent=0, expired=0, bad_claims=0)
        self._options = options
        # A broken transceiver neither sends nor receives.
        self.broken = False
        # Only a restart ends this.
        self.pool_is_poisoned = False
        self._timeout = options.kv_transfer_timeout_ms / 1000

    def note_cancellation(self, spec: Spec) -> None:
        self.broken |= self._options.transfers_fail_after_cancel and spec.session is not None

    async def start(self) -> None:
        self._server = await asyncio.start_server(self._answer_claim, "127.0.0.1", 0)

    def close(self) -> None:
        self._server.close()
        for held in self.held.values():
            held.expiry.cancel()

    def hold(
        self, spec: Spec, rank: int, first: Sample, free_blocks: Callable[[], None]
    ) -> kv_pb2.KvSessionRef:
        self.counts["issued"] += 1
        port = self._server.sockets[0].getsockname()[1]
        session = new_session(self._options, self.counts["issued"], port, rank, first)
        name = session.session_id
        expiry = asyncio.get_running_loop().call_later(self._timeout, self._free, name, "expired")
        self.held[name] = _Held(content_digest(spec, self._options), free_blocks, expiry)
        return session

    async def claim(self, session: kv_pb2.KvSessionRef, spec: Spec) -> Sample:
        """Fetch a session's blocks. Returns the prefill's first token."""
        try:
            first = first_sample(session, spec)
            answer = await asyncio.wait_for(self._ask(session, spec), self._timeout)
        except (OSError, ValueError, LookupError, OverflowError, asyncio.TimeoutError) as error:
            answer = f"{type(error).__name__} {error}"
        if answer != "sent":
            self.counts["bad_claims"] += 1
            raise TransferFailed(f"Error in kv cache transfer for generation requests: {answer}")
        return first

    async def _ask(self, session: kv_pb2.KvSessionRef, spec: Spec) -> str:
        if self.pool_is_poisoned:
            return "buffer pool poisoned"
        if self.broken:
            return "the transceiver is in a bad state"
        reader, writer = await asyncio.open_connection("127.0.0.1", prefill_port(session))
        with closing(writer):
            digest = content_digest(spec, self._options)
            writer.write(f"{session.session_id} {digest}\n".encode())
            return (await reader.readline()).decode().strip()

    async def _answer_claim(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        with closing(writer), suppress(OSError, ValueError):
            name, digest = (await reader.readline()).decode().split()
            held = self.held.get(name)
            if self.broken:
                writer.write(b"the connection to the context server was lost\n")
            elif held is None or held.used:
                writer.write(b"the session is unknown, used or expired\n")
            elif held.digest != digest:
                writer.write(b"the prompt, salt or media differ from the prefill's\n")
            else:
                held.used = True
                try:
                    # A send that is cancelled is never reported as done: only the timeout helps.
                    await asyncio.wait_for(reader.read(), self._options.transfer_ms / 1000)
                except asyncio.TimeoutError:
                    self._free(name, "sent")
                    writer.write(b"sent\n")

    def _free(self, name: str, outcome: str) -> None:
        if held := self.held.pop(name, None):
            self.counts[outcome] += 1
            held.expiry.cancel()
            held.free_blocks()
