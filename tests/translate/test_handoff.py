import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sidecar.openengine.v1 import generation_pb2 as pb
from sidecar.openengine.v1 import kv_pb2
from sidecar.worker.translate import handoff
from sidecar.worker.translate.errors import ErrorKind, RequestError
from sidecar.worker.translate.handoff import PrefillStream
from sidecar.worker.translate.plan import Handoff, Plan
from sidecar.worker.translate.stream import AnswerStream
from tests.support.messages import any_message, finished, message, tokens

ENDPOINT = {"host": "h", "port": 1, "protocol": "tcp"}
VALID = {
    "session_id": "7",
    "transfer_backend": "",
    "endpoints": [ENDPOINT],
    "dp_rank": 0,
    "attributes": {},
}


def json_values(numbers):
    leaves = st.none() | st.booleans() | st.text(max_size=5) | numbers
    keys = st.text(max_size=3)
    return st.recursive(
        leaves, lambda inner: st.lists(inner) | st.dictionaries(keys, inner), max_leaves=12
    )


exact = json_values(st.integers(-(2**53), 2**53) | st.floats(allow_nan=False, allow_infinity=False))
sessions = st.builds(
    kv_pb2.KvSessionRef,
    session_id=st.text(min_size=1, max_size=20),
    transfer_backend=st.text(max_size=5),
    endpoints=st.lists(
        st.builds(kv_pb2.KvEndpoint, host=st.just("::1"), port=st.integers(1, 65535))
    ),
    dp_rank=st.integers(0, 2**32 - 1),
    attributes_struct=st.dictionaries(st.text(max_size=5), exact, max_size=4),
)


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 1


@given(sessions)
def test_a_session_survives_json_bit_for_bit(session):
    back = handoff.from_json(json.loads(json.dumps(handoff.to_json(session), allow_nan=False)))
    assert back.SerializeToString(deterministic=True) == session.SerializeToString(
        deterministic=True
    )


@given(st.sampled_from(list(VALID)), json_values(st.integers() | st.floats()))
def test_any_json_is_kept_exactly_or_refused(key, value):
    candidate = {**VALID, key: {"a": value} if key == "attributes" else value}
    try:
        session = handoff.from_json(candidate)
    except handoff.BadHandoff:
        return
    assert handoff.to_json(session) == candidate


def test_the_form_is_that_of_the_rust_sidecar():
    session = kv_pb2.KvSessionRef(session_id="7", attributes_struct={"n": [5.0, 0.5, 2.0**60]})
    assert json.dumps(handoff.to_json(session)) == (
        '{"session_id": "7", "transfer_backend": "", "endpoints": [], "dp_rank": 0, '
        '"attributes": {"n": [5, 0.5, 1.152921504606847e+18]}}'
    )
    assert handoff.from_json({**VALID, "added_by_the_router": 1}).session_id == "7"


def test_the_deepest_handoff_can_be_parsed_by_the_engine():
    session = handoff.from_json({**VALID, "attributes": nested(handoff.MAX_DEPTH)})
    request = pb.GenerateRequest(kv={"session": session})
    assert pb.GenerateRequest.FromString(request.SerializeToString()) == request


BOTH_WAYS = [
    ({"attributes": {"a": [math.inf]}}, r"attributes.a\[0\] is not a finite"),
    ({"attributes": {"a": math.nan}}, "attributes.a is not a finite"),
    ({"attributes": nested(handoff.MAX_DEPTH + 1)}, "nested more than 24"),
    ({"attributes": {"a": "x" * handoff.MAX_BYTES}}, "bytes of text"),
    ({"attributes": {"a": [0] * handoff.MAX_VALUES}}, "more than 100000 values"),
    ({"endpoints": [{"host": "h", "protocol": ""}]}, "port"),
    ({"session_id": ""}, "session_id"),
]


@pytest.mark.parametrize(("change", "named"), BOTH_WAYS, ids=[named for _, named in BOTH_WAYS])
def test_what_cannot_travel_is_refused_by_name_on_both_sides(change, named):
    fields = {**VALID, **change}
    with pytest.raises(handoff.BadHandoff, match=named):
        handoff.from_json(fields)
    attributes = fields.pop("attributes")
    with pytest.raises(handoff.BadHandoff, match=named):
        handoff.to_json(kv_pb2.KvSessionRef(**fields, attributes_struct=attributes))


def test_refusals_of_one_side():
    with pytest.raises(handoff.BadHandoff, match=r"attributes.big is an integer past 2\^53"):
        handoff.from_json({**VALID, "attributes": {"big": 2**53 + 1}})
    session = handoff.from_json(VALID)
    session.attributes_struct.fields["empty"].Clear()
    with pytest.raises(handoff.BadHandoff, match=r"attributes\.empty is a value with no kind"):
        handoff.to_json(session)


READY = message(prefill_ready={"kv_session": handoff.from_json(VALID)})


@given(st.lists(any_message | st.just(READY), max_size=5), st.sampled_from(["OK", "UNAVAILABLE"]))
def test_a_prefill_gives_one_chunk_or_a_typed_error(messages, status):
    stream, chunks = PrefillStream(Plan("id", 5, 1)), []
    try:
        for payload in messages:
            chunks += [] if stream.complete else stream.receive(payload)
        chunks += stream.receive_status(status, "")
    except RequestError:
        assert chunks == []
    else:
        (chunk,) = chunks
        assert (chunk["finish_reason"] == "length") == (chunk.get("disaggregated_params") == VALID)


def test_a_prefill_that_ends_on_length_without_a_handoff_has_failed():
    stream = PrefillStream(Plan("id", 5, 1))
    assert stream.receive(tokens(7)) + stream.receive(finished(pb.FINISH_REASON_LENGTH)) == []
    with pytest.raises(RequestError, match="without a handoff") as caught:
        stream.receive_status("OK", "")
    assert caught.value.kind is ErrorKind.FAILED


@pytest.mark.parametrize(
    ("expected", "ids", "reason"),
    [
        ({"max_tokens": 1}, [7], "length"),
        ({"max_tokens": 1, "stop_ids": {7}}, [7], "length"),
        ({"max_tokens": 9, "stop_ids": {7}, "trimmed_ids": {7}}, [], "stop"),
        ({"max_tokens": 9, "stop_ids": {7}}, [7], "stop"),
        ({"max_tokens": 9, "stop_ids": {7}, "ignore_eos": True}, [7, 8], None),
    ],
)
def test_decode_applies_the_rules_to_the_first_token(expected, ids, reason):
    stream = AnswerStream(Plan("id", 5, handoff=Handoff(kv_pb2.KvSessionRef()), **expected))
    (chunk,) = stream.receive(tokens(7, 8))
    assert (chunk["token_ids"], chunk.get("finish_reason")) == (ids, reason)
