"""The fast paths give what the plain ones give."""

import asyncio
from array import array
from itertools import pairwise, product
from unittest.mock import Mock

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from sidecar.openengine.http2 import MessageReader
from sidecar.openengine.token_ids import PlainTokenReader, encode_prompt
from sidecar.openengine.v1 import generation_pb2 as pb
from sidecar.worker.requests.request import MAX_BACKLOG, MAX_BACKLOG_BYTES
from sidecar.worker.translate.plan import Plan
from tests.support.engine_settings import Collecting, request_for
from tests.support.messages import any_message, finished, message
from tests.support.wire import prefixed

STOP = 2
EDGES = [2**bits + step for bits in (7, 14, 21) for step in (-1, 0)]
# 8, 18 and 26 are also the keys around an id.
ids = st.sampled_from([1, 8, 18, 26, *EDGES]) | st.integers(1, 2**28 - 1)
any_ids = ids | st.sampled_from([0, STOP, 2**28, 2**32 - 1])
UNKNOWN_FIELD = b"\x78\x01"
texts = st.sampled_from(["", "", "a", "é", "\x08A"])
extras = st.sampled_from([{}, {}, {}, {"rank": 1}, {"logprob": -1}, {"token": "\x08A"}])


def plain(tokens, index=0, unknown=None):
    """`unknown` is the depth at which it has a field that we do not know."""
    response = pb.GenerateResponse(request_id="id")
    response.token.output_index = index
    infos = [response.token.tokens.add(token_id=token) for token in tokens]
    if unknown is not None:
        [response, response.token, *infos, response][unknown].MergeFromString(UNKNOWN_FIELD)
    return response.SerializeToString()


@st.composite
def damaged(draw):
    payload = bytearray(plain(draw(st.lists(ids, max_size=4))))
    at = draw(st.integers(0, len(payload)))
    payload[at : at + draw(st.integers(0, 2))] = draw(st.binary(max_size=2))
    return bytes(payload)


@given(st.lists(st.lists(ids, min_size=1, max_size=60), max_size=4))
def test_messages_of_any_size_are_read_up_to_the_first_other_one(batches):
    payloads = [*map(plain, batches), finished(), plain([5])]
    expected = [token for batch in batches for token in batch]
    assert PlainTokenReader("id").read(payloads) == (expected, len(batches))


def assert_protobuf_reads_alike(payload):
    tokens, count = PlainTokenReader("id").read([payload])
    if count:
        response = pb.GenerateResponse.FromString(payload)
        # The slow path, too, takes a message that names no request.
        response.request_id = response.request_id or "id"
        assert response == pb.GenerateResponse.FromString(plain(tokens))


@given(damaged())
def test_whatever_it_reads_protobuf_reads_alike(payload):
    assert_protobuf_reads_alike(payload)


@pytest.mark.parametrize("token", [1, *EDGES, 151_643])
def test_a_lone_token_is_read_and_no_change_of_a_byte_is_misread(token):
    whole = plain([token])
    assert PlainTokenReader("id").read([whole]) == ([token], 1)
    for at, byte in product(range(len(whole)), range(256)):
        assert_protobuf_reads_alike(whole[:at] + bytes([byte]) + whole[at + 1 :])


@pytest.mark.parametrize("tokens", [[5], [5, 6]])
def test_the_tokens_of_another_request_are_not_read(tokens):
    assert PlainTokenReader("ie").read([plain(tokens)]) == ([], 0)


# Protobuf leaves the id 0 out, so such a token could get lost, or another field pass for its id.
@given(st.lists(st.tuples(st.just(0) | ids, extras), min_size=1, max_size=4), texts)
@example([(0, {"rank": 1})], "")
@example([(0, {}), (7, {"rank": 1})], "")
def test_only_tokens_with_an_id_and_nothing_else_are_read(tokens, text):
    infos = [{"token_id": token, **extra} for token, extra in tokens]
    payload = message(token={"output_index": 0, "tokens": infos, "text": text})
    are_plain = not text and all(token and not extra for token, extra in tokens)
    expected = ([token for token, _ in tokens], 1) if are_plain else ([], 0)
    assert PlainTokenReader("id").read([payload]) == expected


def test_a_cut_token_is_not_completed_by_the_next_message():
    whole = plain([5])
    cut = whole[:5] + bytes([whole[5] - 1]) + whole[6:-1]
    assert PlainTokenReader("id").read([cut, whole]) == ([], 0)


usual = st.builds(plain, st.lists(ids, min_size=1, max_size=4) | st.just([300] * 200))
odd = st.one_of(
    st.builds(
        plain, st.lists(any_ids, max_size=4), st.integers(0, 1), st.none() | st.integers(0, 2)
    ),
    st.builds(plain, st.just([7, STOP])),
    st.just(message(token={"output_index": 0, "tokens": [{"token_id": 7}]}, usage={})),
    any_message,
    damaged(),
)
streams = st.lists(st.tuples(st.lists(usual, max_size=3), odd), max_size=4)


options = st.sampled_from([{}, {}, {}, {"logprobs": 0}, {"stop_strings": ("x",)}])
LONG = plain(range(10, 610))
SCORED = message(token={"output_index": 0, "tokens": [{"token_id": 7, "logprob": -1}]})


class Unread(Collecting):
    def put(self, chunk):
        super().put(chunk)
        return len(self.chunks)

    def after_backlog(self, callback):
        pass


def begun(sink, **fields):
    """A request that has had its first token, which always takes the plain path."""
    request = request_for(Plan("id", 5, 10**6, stop_ids=frozenset({STOP}), **fields), sink)
    request.on_messages([SCORED])
    return request


@given(streams, st.integers(1, 2), st.lists(st.floats(0, 1), max_size=8), options)
# The stop token must wait for the finish, also when it comes in a read of its own.
@example([([plain([7])], plain([7, STOP]))], 1, [0.3], {})
@example([([LONG], LONG)], 1, [], {})
@example([([LONG], LONG)], 1, [], {"logprobs": 0})
def test_both_paths_give_the_same_answer_however_the_stream_is_read(parts, choices, cuts, fields):
    payloads = [payload for run, other in parts for payload in (*run, other)]
    payloads += [finished(index=index) for index in range(choices)]
    wire = b"".join(map(prefixed, payloads))
    edges = [0, *sorted(int(cut * len(wire)) for cut in cuts), len(wire)]
    reader = MessageReader()
    reads = [reader.feed(wire[start:end]) for start, end in pairwise(edges)]

    async def answer(batches, *, is_fast):
        request = begun(sink := Collecting(), choices=choices, **fields)
        if not is_fast:
            request.stream.plain_tokens = lambda _: ([], 0)
        for batch in filter(None, batches):
            if not request.error:
                request.on_messages(batch)
        of_each = [[c for c in sink.chunks if c["index"] == index] for index in range(choices)]
        tokens = [[token for chunk in chunks for token in chunk["token_ids"]] for chunks in of_each]
        # Tokens that are read with the finish may share its chunk.
        ends = [
            [c | {"token_ids": None} for c in chunks if "finish_reason" in c] for chunks in of_each
        ]
        return tokens, ends, str(request.error), request.tokens, request.stream.further_tokens

    one_by_one = [[payload] for payload in payloads]
    assert asyncio.run(answer(reads, is_fast=True)) == asyncio.run(
        answer(one_by_one, is_fast=False)
    )


async def test_messages_that_wait_together_share_chunks_and_are_not_parsed_one_by_one():
    request = begun(sink := Collecting())
    request.stream.receive = None
    request.on_messages([plain([9] * 20)] * 30)
    assert [len(chunk["token_ids"]) for chunk in sink.chunks] == [1, 256, 256, 88]
    assert (request.tokens, request.stream.further_tokens) == (601, 570)
    assert request.last_token_at > request.first_token_at


async def test_a_client_that_is_behind_pauses_the_fast_path_by_bytes():
    request = begun(sink := Unread())
    request._call = call = Mock()
    payloads = [plain([300] * 257)]
    for reads in range(1, MAX_BACKLOG):  # noqa: B007
        request.on_messages(payloads * 4)
        if request.waits_for == "client":
            break
    assert call.pause.call_count == 1
    assert reads * 4 * len(payloads[0]) <= MAX_BACKLOG_BYTES
    assert len(sink.chunks) < MAX_BACKLOG


@given(st.lists(any_ids, min_size=1, max_size=20), st.sampled_from([1, 1, 500, 8192, 8193]))
def test_protobuf_reads_a_prompt_back_whatever_its_length_and_ids(some, times):
    prompt = (some * times)[:20_000]
    for form in (prompt, array("I", prompt)):
        assert pb.GenerateRequest.FromString(encode_prompt(form)).token_ids.ids == prompt
