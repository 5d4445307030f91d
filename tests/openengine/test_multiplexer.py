"""The parsers of the builtin transport, with no sockets."""

import random
import struct
from collections import Counter
from itertools import pairwise

import hpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sidecar.openengine.http2 import MessageReader, final_status
from sidecar.openengine.http2.multiplexer import (
    RECEIVE_WINDOW,
    Code,
    Ending,
    FrameReader,
    Multiplexer,
    Stream,
)
from tests.support.wire import GRPC_HEADERS, frame, prefixed

HEADERS = frame(1, 4, 1, hpack.Encoder().encode(GRPC_HEADERS))


def setting(name, value):
    return frame(4, 0, 0, struct.pack(">HI", name, value))


def window(stream_id, amount):
    return frame(8, 0, stream_id, struct.pack(">I", amount))


def opened(*bodies):
    multiplexer = Multiplexer()
    multiplexer.receive(frame(4, 0, 0))
    multiplexer.outbox.take()
    streams = [Stream([(":method", "POST")], body, list) for body in bodies]
    for stream in streams:
        multiplexer.open(stream)
    return multiplexer, streams


def sent(multiplexer):
    return FrameReader().feed(b"".join(iter(multiplexer.outbox.take, b"")))


def cut_up(data, rng):
    cuts = sorted(rng.choices(range(len(data) + 1), k=rng.choice([0, 3, len(data)])))
    return [data[start:end] for start, end in pairwise([0, *cuts, len(data)])]


def conversation(answers, rng):
    """What a server might send: the streams interleaved, in frames split and padded at will."""
    encoder, wire = hpack.Encoder(), []

    def padded(kind, flags, stream_id, payload):
        if (padding := rng.choice([None, 0, 9])) is None:
            return frame(kind, flags, stream_id, payload)
        return frame(kind, flags | 8, stream_id, bytes([padding]) + payload + bytes(padding))

    def headers(stream_id, flags, fields):
        first, *rest = cut_up(encoder.encode(fields), rng)
        yield padded(1, flags | 4 * (not rest), stream_id, first)
        for number, piece in enumerate(rest, start=1):
            yield frame(9, 4 * (number == len(rest)), stream_id, piece)

    def answer(stream_id, messages):
        yield b"".join(headers(stream_id, 0, GRPC_HEADERS))
        for piece in cut_up(b"".join(map(prefixed, messages)), rng):
            yield padded(0, 0, stream_id, piece)
        yield b"".join(headers(stream_id, 1, [("grpc-status", "0")]))

    speakers = [answer(2 * number + 1, messages) for number, messages in enumerate(answers)]
    while speakers:
        wire.append(next(speaker := rng.choice(speakers), None) or speakers.remove(speaker) or b"")
        wire.append(rng.choice([b"", b"", frame(6, 0, 0, bytes(8)), window(0, 1), setting(3, 9)]))
    return b"".join(wire)


def outcomes(wire, count, rng):
    multiplexer, streams = opened(*[b"request"] * count)
    readers, messages = {s: MessageReader() for s in streams}, {s: [] for s in streams}
    for piece in cut_up(wire, rng):
        for stream in multiplexer.receive(piece):
            if not readers[stream].refusal:
                messages[stream] += readers[stream].feed(b"".join(stream.inbox))
            stream.inbox.clear()
        sent(multiplexer)
        if multiplexer.closed:
            break
    multiplexer.lose("the end")
    assert multiplexer.closed
    ends = (readers[s].refusal or final_status(s, mid_message=readers[s].partial) for s in streams)
    return [(code, messages[stream]) for stream, (code, _) in zip(streams, ends, strict=True)]


@given(
    st.lists(st.lists(st.binary(max_size=40), max_size=4), min_size=1, max_size=3), st.integers()
)
def test_the_messages_do_not_depend_on_the_framing(answers, seed):
    rng = random.Random(seed)
    wire = conversation(answers, rng)
    assert outcomes(wire, len(answers), rng) == [("OK", messages) for messages in answers]


def test_fuzz_damaged_bytes_end_every_stream_with_a_status():
    rng, codes = random.Random(1), Counter()
    for _ in range(4000):
        wire = bytearray(conversation([[b"one", b"two"], [b"three"]], rng))
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(wire) + 1)
            stray = frame(
                rng.randrange(11), rng.randrange(48), rng.randrange(6), rng.randbytes(at % 9)
            )
            wire[at : at + rng.choice([0, 1, 1, 9])] = rng.choice([b"", rng.randbytes(1), stray])
        codes.update(code for code, _ in outcomes(bytes(wire), 2, rng))
    assert {"OK", "UNAVAILABLE", "INTERNAL", "UNKNOWN", "RESOURCE_EXHAUSTED"} <= set(codes)


_grant = st.tuples(st.sampled_from([0, 1, 3, "setting"]), st.integers(1, 100_000))


@given(st.lists(st.integers(1, 200_000), min_size=2, max_size=2), st.lists(_grant, max_size=8))
def test_bodies_use_their_windows_fully_and_never_overrun_them(sizes, grants):
    multiplexer, _ = opened(*map(bytes, sizes))
    left, initial = {1: sizes[0], 3: sizes[1]}, 65535
    windows = dict.fromkeys((0, 1, 3), initial)
    for target, amount in [(0, 1), *grants]:
        if target == "setting":
            multiplexer.receive(setting(4, amount))
            windows |= {stream_id: windows[stream_id] + amount - initial for stream_id in left}
            initial = amount
        else:
            multiplexer.receive(window(target, amount))
            windows[target] += amount
        for _, flags, stream_id, payload in (f for f in sent(multiplexer) if f[0] == 0):
            for counter, key in ((windows, 0), (windows, stream_id), (left, stream_id)):
                counter[key] -= len(payload)
                assert counter[key] >= 0
            assert flags == (left[stream_id] == 0)
        assert all(min(left[i], windows[i], windows[0]) <= 0 for i in left)


def test_a_short_request_does_not_wait_for_a_long_one():
    multiplexer, _ = opened(bytes(1 << 20), b"short")
    assert b"short" in multiplexer.outbox.take()


def test_only_data_behind_a_pings_reply_permits_the_next_ping():
    multiplexer, _ = opened(b"request")
    data = frame(0, 0, 1, prefixed(b"token"))
    multiplexer.ping()
    permitted = []
    for received in (HEADERS + data, frame(6, 1, 0, bytes(8)), data):
        multiplexer.receive(received)
        permitted.append(multiplexer.has_data_since_ping)
    assert permitted == [False, False, True]


def test_the_connections_window_is_topped_up_for_cancelled_streams_too():
    multiplexer, (stream,) = opened(b"request")
    multiplexer.cancel(stream)
    multiplexer.receive(frame(0, 0, 1, bytes(16384)) * 1025)
    assert (8, 0, 0, struct.pack(">I", 16384 * 1024)) in sent(multiplexer)


@pytest.mark.parametrize(
    ("wire", "code"),
    [
        (frame(0, 0, 1, bytes(16385))[:9], Code.FRAME_SIZE_ERROR),
        (frame(6, 0, 0, bytes(7)), Code.FRAME_SIZE_ERROR),
        (frame(4, 0, 0, bytes(5)), Code.FRAME_SIZE_ERROR),
        (frame(0, 0, 1, b"early"), Code.PROTOCOL_ERROR),
        (frame(0, 0, 3, b"unopened"), Code.PROTOCOL_ERROR),
        (HEADERS + frame(0, 8, 1, b"\x05"), Code.PROTOCOL_ERROR),
        (frame(1, 0, 1) + frame(6, 0, 0, bytes(8)), Code.PROTOCOL_ERROR),
        (frame(9, 4, 1), Code.PROTOCOL_ERROR),
        (frame(5, 4, 1, bytes(4)), Code.PROTOCOL_ERROR),
        (setting(5, 100), Code.PROTOCOL_ERROR),
        (window(0, 0), Code.PROTOCOL_ERROR),
        (window(1, 2**31 - 1), Code.FLOW_CONTROL_ERROR),
        (HEADERS + frame(0, 0, 1, bytes(1024)) * (RECEIVE_WINDOW // 1024 + 1), 3),
        (frame(1, 4, 1, b"\xff\xff\x01"), Code.COMPRESSION_ERROR),
        (frame(1, 0, 1) + frame(9, 0, 1, bytes(16384)) * 65, Code.ENHANCE_YOUR_CALM),
    ],
    ids=lambda value: None if isinstance(value, int) else value[:20].hex(),
)
def test_a_violation_ends_the_connection_and_names_its_kind(wire, code):
    multiplexer, (stream,) = opened(b"request")
    assert list(multiplexer.receive(wire)) == [stream]
    assert (stream.ending, multiplexer.closed) == (Ending.CONNECTION_LOST, True)
    assert sent(multiplexer)[-1] == (7, 0, 0, struct.pack(">II", 0, code))
