"""The relay and its sequence, between a model of the engine and a model of the router."""

import asyncio

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sidecar.kv_events.batch import Unreadable, check_batch
from sidecar.kv_events.relay import Relay
from sidecar.kv_events.sequence import Batch
from sidecar.telemetry.metrics import Metrics

encode, decode = msgspec.msgpack.encode, msgspec.msgpack.decode


def stored(*hashes, tokens=None, size=2):
    tokens = [7] * size * len(hashes) if tokens is None else tokens
    return {"type": "BlockStored", "block_hashes": hashes, "token_ids": tokens, "block_size": size}


def removed(*hashes):
    return {"type": "BlockRemoved", "block_hashes": hashes}


class Done(Exception):
    pass


class World:
    def __init__(self, retained, holes=()):
        self.cache, self.view, self.log, self.live = set(), set(), [], []
        self.retained, self.holes, self.clock, self.engines = retained, list(holes), 0, 0
        self.metrics, self.forwarded = Metrics(), []
        self.relay = Relay(0, 2, self.to_router, self.metrics.relay(0))

    def toggle(self, block, fate):
        event = removed(block) if block in self.cache else stored(block)
        self.cache ^= {block}
        self.clock += 1
        payload = encode([float(self.clock), [event], 0])
        batch = Batch(len(self.log), payload[:-2] if fate == "garbled" else payload)
        self.log.append(None if fate == "never kept" else batch)
        self.live += [batch] * {"lost": 0, "never kept": 0, "twice": 2}.get(fate, 1)

    async def to_router(self, payload):
        time, events, _ = decode(payload)
        self.forwarded += [time] if time else []
        for event in events:
            if event["type"] == "AllBlocksCleared":
                self.view.clear()
            elif event["type"] == "BlockStored":
                self.view.update(event["block_hashes"])
            else:
                self.view.difference_update(event["block_hashes"])

    async def next_batch(self, patience_secs):
        if not self.live:
            raise Done
        return self.live.pop(0)

    async def replay(self, start, *, unless_live):
        if unless_live and self.live:
            return
        kept = self.log[max(start, len(self.log) - self.retained) :]
        for place, batch in enumerate(filter(None, kept)):
            if not (place and self.holes and self.holes.pop()):
                yield batch

    async def read(self):
        await self.relay.meet(str(self.engines))
        with pytest.raises(Done):
            await self.relay.follow(self)

    async def play(self, script):
        for action, block in script:
            if action == "read":
                await self.read()
            elif action == "restart":
                self.cache, self.log, self.live, self.engines = set(), [], [], self.engines + 1
            elif action == "repeat":
                self.live += filter(None, self.log[block : block + 1])
            else:
                self.toggle(block, action)
        self.toggle(-1, "sent")
        await self.read()

    def count(self, name, **labels):
        labels = {"dp_rank": "0", **labels}
        return self.metrics.registry.get_sample_value(f"sidecar_kv_{name}_total", labels)


def scripts(*actions):
    return st.lists(st.tuples(st.sampled_from(actions), st.integers(0, 5)), max_size=40)


REPAIRABLE = ("sent", "lost", "twice", "read", "restart")
HOLES = st.lists(st.booleans(), max_size=10)


@given(scripts(*REPAIRABLE, "never kept", "garbled", "repeat"), st.integers(0, 8), HOLES)
def test_the_router_never_keeps_a_block_that_the_engine_dropped(script, retained, holes):
    world = World(retained, holes)
    asyncio.run(world.play(script))
    assert {-1} <= world.view <= world.cache


@given(scripts(*REPAIRABLE), HOLES)
def test_with_a_replay_the_view_is_exact_and_each_batch_goes_once_in_order(script, holes):
    world = World(1000, holes)
    asyncio.run(world.play(script))
    assert world.view == world.cache
    assert world.forwarded == sorted(set(world.forwarded))
    assert world.count("clears", reason="gap") == 0


async def test_a_rewind_is_a_restart_even_when_the_instance_id_does_not_say_so():
    world = World(1000)
    await world.play([("sent", 1), ("sent", 2)])
    world.cache, world.log = set(), []
    await world.play([("lost", 3)])
    assert (world.view, world.count("clears", reason="restart")) == ({3, -1}, 1)


async def test_a_late_start_without_a_replay_is_counted_apart_from_gaps():
    world = World(0)
    await world.play([("lost", 1)])
    assert (world.count("clears", reason="late_start"), world.count("gaps")) == (1, 0)


async def test_another_block_size_is_reported_and_only_its_removals_go_on(caplog):
    world = World(0)
    world.view = {5}
    world.live = [Batch(0, encode([1.0, [stored(1, size=4), removed(5)], 0]))]
    await world.read()
    assert (world.view, world.count("mismatches")) == (set(), 1)
    assert "--kv-block-size 4" in caplog.text


def test_a_plain_batch_passes_untouched_with_fields_that_we_do_not_know():
    payload = encode([1.0, [{**stored(1, -2), "group_idx": 0}], 3])
    assert check_batch(payload, 3, 2).payload is payload


def test_blocks_from_the_first_image_on_are_left_out():
    events = [stored(1, 2, 3, tokens=[7, 7, 7, "ab12", 7, 7]), stored(4, tokens=["ab", 7])]
    _, (kept, gone), rank = decode(check_batch(encode([1.0, [*events, removed(9)]]), 1, 2).payload)
    assert (kept["block_hashes"], kept["token_ids"]) == ([1], [7, 7])
    assert (gone["block_hashes"], rank) == ([9], 1)


@pytest.mark.parametrize(
    "batch",
    [
        {},
        [1.0, [{"type": "BlockMoved"}], 0],
        [1.0, [removed(b"hash")], 0],
        [1.0, [stored(1, tokens=[7])], 0],
        [1.0, [stored(1, tokens=[7, -1])], 0],
        [1.0, [stored(1)], 1],
    ],
)
def test_a_batch_that_dynamo_could_misread_is_a_loss(batch):
    with pytest.raises(Unreadable):
        check_batch(encode(batch), 0, 2)


@given(st.binary(max_size=64), st.integers(0, 80))
def test_damaged_bytes_are_read_or_refused(noise, place):
    payload = encode([1.0, [stored(1, 2), removed(3)], 0])
    try:
        checked = check_batch(payload[:place] + noise + payload[place + len(noise) :], 0, 2)
    except Unreadable:
        return
    assert checked.stored_blocks <= 2
