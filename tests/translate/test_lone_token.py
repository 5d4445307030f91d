from hypothesis import given
from hypothesis import strategies as st

from sidecar.openengine.v1 import generation_pb2 as pb
from sidecar.translate.request import Expectation
from sidecar.translate.stream import AnswerStream, LoneTokenReader
from tests.support.messages import finished, message


def lone(token, index=0, **fields):
    return message(token={"output_index": index, "tokens": [{"token_id": token}], **fields})


@given(st.integers(1, 2**21 - 1) | st.sampled_from([127, 128, 16383, 16384]))
def test_every_id_of_a_vocabulary_is_read(token):
    assert LoneTokenReader("id").read(lone(token)) == token


@given(st.integers(0, 2**22), st.integers(1, 14), st.binary(max_size=3))
def test_whatever_it_reads_protobuf_reads_alike(token, from_end, damage):
    payload = bytearray(lone(token))
    payload[-from_end : len(payload) - from_end + len(damage)] = damage
    if (read := LoneTokenReader("id").read(bytes(payload))) is not None:
        assert pb.GenerateResponse.FromString(bytes(payload)).SerializeToString() == lone(read)


@given(st.lists(st.tuples(st.sampled_from([0, 2, 7, 300]), st.integers(0, 1)), max_size=12))
def test_the_chunks_are_those_of_the_ordinary_way(events):
    def chunks(**fields):
        stream = AnswerStream(Expectation("id", 5, 99, choices=2, stop_ids=frozenset({2})))
        payloads = [*(lone(*event, **fields) for event in events), finished(), finished(index=1)]
        return [stream.receive(payload) for payload in payloads], stream.tokens_seen

    assert chunks() == chunks(text="which the short way does not take")
