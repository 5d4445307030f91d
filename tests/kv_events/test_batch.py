import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sidecar.worker.kv_events.batch import Unreadable, read_batch

encode = msgspec.msgpack.encode


def stored(*hashes, tokens=None):
    tokens = [7] * 2 * len(hashes) if tokens is None else tokens
    return {"type": "BlockStored", "block_hashes": hashes, "token_ids": tokens, "block_size": 2}


def removed(*hashes):
    return {"type": "BlockRemoved", "block_hashes": hashes}


def hashes_in(events):
    return [event.block_hashes for event in read_batch(encode([1.0, events]), 1, 2).usable]


def test_fields_that_we_do_not_know_do_no_harm():
    assert hashes_in([{**stored(1, -2), "group_idx": 0}]) == [[1, -2]]


def test_blocks_from_the_first_image_on_are_left_out():
    events = [stored(1, 2, 3, tokens=[7, 7, 7, "ab12", 7, 7]), stored(4, tokens=["ab", 7])]
    assert hashes_in([*events, removed(9)]) == [[1], [9]]


@pytest.mark.parametrize(
    "batch",
    [
        {},
        [1.0, [{"type": "BlockMoved"}], 0],
        [1.0, [removed(b"hash")], 0],
        [1.0, [removed(2**63)], 0],
        [1.0, [stored(1, tokens=[7])], 0],
        [1.0, [stored(1, tokens=[7, -1])], 0],
        [1.0, [stored(1)], 1],
    ],
)
def test_a_batch_that_could_be_misread_is_a_loss(batch):
    with pytest.raises(Unreadable):
        read_batch(encode(batch), 0, 2)


@given(st.binary(max_size=64), st.integers(0, 80))
def test_damaged_bytes_are_read_or_refused(noise, place):
    payload = encode([1.0, [stored(1, 2), removed(3)], 0])
    try:
        events = read_batch(payload[:place] + noise + payload[place + len(noise) :], 0, 2)
    except Unreadable:
        return
    assert len(events.usable) <= 2
