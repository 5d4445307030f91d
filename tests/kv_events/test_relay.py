"""The relay, its sequence and its healing, under every kind of loss."""

import asyncio
import hashlib

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sidecar.worker.kv_events import prompts, view
from sidecar.worker.kv_events.batch import Batch
from sidecar.worker.kv_events.prompts import Layout, block_hashes
from tests.support.kv_world import World, prefixes_of

SYSTEM = [1, 2, 3, 4]
# Few tokens, so that prompts share prefixes.
PROMPTS = st.lists(st.integers(1, 2), min_size=2, max_size=9)
SALTS = st.sampled_from([None, None, "a", "b"])
HOLES = st.lists(st.booleans(), max_size=10)
LAYOUTS = st.sampled_from(["python", "cpp"])
REPAIRABLE = ("sent", "sent", "lost", "twice")
LOSSES = ("lost", "never kept", "garbled")
ANY_FATE = (*REPAIRABLE, *LOSSES[1:])


def scripts(fates, *others):
    fate = st.sampled_from(fates)
    asking = st.tuples(st.just("ask"), PROMPTS, SALTS, fate)
    evicting = st.tuples(st.just("evict"), st.integers(1, 6), fate)
    return st.lists(asking | evicting | st.tuples(st.sampled_from(others)), max_size=30)


async def play(world, script):
    """Returns the prefixes that were used and extended since the last loss."""
    used = set()
    for action, *arguments in script:
        is_loss = action.startswith("restart") or any(fate in arguments for fate in LOSSES)
        if action == "read":
            await world.read()
        elif action == "repeat":
            world.live += filter(None, world.log[:1])
        elif getattr(world, action)(*arguments) and not is_loss:
            used |= prefixes_of(*arguments[:2])
        if is_loss:
            used.clear()
        used &= world.cache
    await world.settle()
    return used


@given(
    scripts(ANY_FATE, "read", "restart_engine", "restart_sidecar"),
    st.integers(0, 8),
    HOLES,
    LAYOUTS,
)
def test_the_view_has_only_cached_blocks_and_all_that_were_extended_since_the_loss(
    script, retained, holes, layout
):
    world = World(retained, holes, layout)
    used = asyncio.run(play(world, script))
    assert used <= world.router.view <= world.cache
    assert set(world.router.references.values()) == {1}


@given(scripts(ANY_FATE, "read", "repeat", "restart_sidecar"), st.integers(0, 8))
def test_in_an_unknown_layout_nothing_is_healed_and_no_dropped_block_stays(script, retained):
    world = World(retained, layout="unknown")
    asyncio.run(play(world, script))
    assert {prefix[1:] for prefix in world.router.view} <= {prefix[1:] for prefix in world.cache}
    assert world.count("healed_blocks") == 0


@given(scripts(REPAIRABLE, "read", "restart_engine"), HOLES, LAYOUTS)
def test_with_a_replay_the_view_is_exact(script, holes, layout):
    world = World(1000, holes, layout)
    asyncio.run(play(world, script))
    assert world.router.view == world.cache
    assert world.count("clears", reason="gap") == 0


def late_start(salt=None, **options):
    """A sidecar that has missed the store of the system prompt."""
    world = World(0, **options)
    world.ask(SYSTEM, salt)
    world.restart_sidecar()
    return world


@pytest.mark.parametrize("salt", [None, "tenant"])
async def test_ancestors_are_healed_and_their_removal_is_heard(salt):
    world = late_start(salt)
    world.ask([*SYSTEM, 5, 6], salt)
    await world.read()
    assert world.router.view == prefixes_of([*SYSTEM, 5, 6], salt)
    assert [world.count(f"{name}_blocks") for name in ("healed", "stored", "orphaned")] == [2, 1, 0]
    assert (world.count("clears", reason="late_start"), world.count("gaps")) == (1, 0)
    world.evict(3)
    await world.read()
    assert not world.router.view


async def test_a_prompt_alone_is_no_proof_and_an_orphan_can_be_healed_later():
    world = late_start()
    world.ask(SYSTEM)
    world.ask([*SYSTEM, 7, 7, 8, 8], fate="never kept", seen=False)
    world.ask([*SYSTEM, 7, 7, 8, 8, 9, 9], seen=False)
    await world.read()
    assert (world.router.view, world.count("orphaned_blocks")) == (set(), 1)
    world.ask(longer := [*SYSTEM, 7, 7, 8, 8, 9, 9, 3, 3])
    await world.read()
    assert world.router.view == prefixes_of(longer)


async def test_a_tenant_whose_blocks_were_replayed_before_its_first_prompt_gets_them_back():
    world = World(1000)
    world.ask(SYSTEM, "tenant")
    world.restart_sidecar()
    await world.read()
    world.ask([*SYSTEM, 5, 6], "tenant")
    await world.read()
    assert world.router.view == world.cache


async def test_a_parent_that_the_engine_left_out_is_not_healed_since_its_removal_would_be_too():
    world = World(1000)
    await world.settle()
    world.pool._journal = False
    world.ask(SYSTEM)
    world.pool._journal = True
    world.ask([*SYSTEM, 5, 6])
    await world.read()
    assert (world.count("healed_blocks"), world.count("orphaned_blocks")) == (0, 1)


@pytest.mark.parametrize("length", [2, 300])
async def test_an_unknown_layout_is_reported_once(caplog, length):
    world = late_start(layout="unknown")
    for token in range(10, 40):
        world.ask([*SYSTEM, *[token] * length])
    await world.read()
    assert caplog.text.count("a layout that this version does not know") == 1


async def test_events_from_before_our_time_are_no_sign_of_an_unknown_layout(caplog):
    world = late_start()
    for token in range(10, 40):
        world.ask([*SYSTEM, token, token], seen=False)
    world.ask([7])
    await world.read()
    assert (world.count("orphaned_blocks"), "does not know" in caplog.text) == (30, False)


async def test_a_whole_view_hashes_no_prompt_and_keeps_few(monkeypatch):
    monkeypatch.setattr(prompts.Prompts, "_hashes_of", None)
    monkeypatch.setattr(prompts, "STANDBY_BYTES", 100)
    world = World(1000)
    for token in range(10, 110):
        world.ask([*SYSTEM, token, token])
        await world.read()
    assert world.router.view == world.cache
    assert 0 < world.prompts.size <= 100


def test_prompts_are_bounded_in_size_number_and_age(monkeypatch):
    kept = prompts.Prompts(2)
    for size in [1 << 20] * 100 + [prompts.MAX_BYTES + 1]:
        kept.add(bytes(size), "tenant")
    assert kept.size == prompts.MAX_BYTES
    for _ in range(2 * prompts.MAX_PROMPTS):
        kept.add(b"x", None)
    assert kept.size == prompts.MAX_PROMPTS
    later = prompts.time.monotonic() + prompts.KEEP_SECS + 1
    monkeypatch.setattr(prompts.time, "monotonic", lambda: later)
    kept.trim()
    assert kept.size == 0


async def test_a_long_chain_goes_out_in_small_events_and_survives_a_cancellation():
    world = World(0)
    world.ask(prompt := list(range(2000)))
    world.restart_sidecar()
    world.ask([*prompt, 1, 1])
    reading = asyncio.create_task(world.read())
    while not world.router.events:
        await asyncio.sleep(0)
    reading.cancel()
    await world.read()
    assert (world.router.view, max(world.router.references.values())) == (world.cache, 1)
    world.evict(2000)
    await world.read()
    sizes = {(event["type"], len(event["block_hashes"])) for event in world.router.events}
    assert max(sizes) == ("stored", view.BLOCKS_PER_STORE)
    assert max(size for _, size in sizes) == view.BLOCKS_PER_REMOVAL


@pytest.mark.parametrize(("layout", "width"), [(Layout.PYTHON, 8), (Layout.CPP, 4)])
def test_the_chain_is_as_upstream_describes_it(layout, width):
    key = hashlib.sha256(b"\0").digest()
    key = hashlib.sha256(key + (70000).to_bytes(width, "little")).digest()
    assert list(block_hashes([70000], 1, None, layout)) == [key[:8]]


async def test_a_rewind_is_a_restart_even_when_the_instance_id_does_not_say_so():
    world = World(1000)
    for token in (1, 2, 3):
        world.ask([token, token])
    await world.read()
    world.restart_engine()
    world.engines -= 1
    world.ask([4, 4], fate="lost")
    await world.settle()
    assert (world.router.view, world.count("clears", reason="restart")) == (world.cache, 1)


async def test_another_block_size_is_reported_and_only_its_removals_go_on(caplog):
    world = World(0)
    world.ask([1, 1])
    await world.read()
    other = {"type": "BlockStored", "block_hashes": [1], "token_ids": [7] * 4, "block_size": 4}
    removal = {"type": "BlockRemoved", "block_hashes": list(world.router.prefixes)}
    world.live = [Batch(1, msgspec.msgpack.encode([1.0, [other, removal], 0]))]
    await world.read()
    assert (world.router.view, world.count("mismatches")) == (set(), 1)
    assert "--kv-block-size 4" in caplog.text


async def test_guesses_are_withdrawn_when_another_rank_shows_the_layout():
    world = World(1000)
    world.ask(SYSTEM, "tenant")
    world.restart_sidecar()
    await world.read()
    assert world.router.view == prefixes_of(SYSTEM)
    world.prompts.layout = Layout.CPP
    await world.read()
    assert not world.router.view


async def test_an_image_behind_a_prefix_heals_that_prefix():
    world = late_start()
    world.ask([*SYSTEM, 5, 6])
    time, (store,), rank = msgspec.msgpack.decode(world.live[0].payload)
    world.live = [
        Batch(1, msgspec.msgpack.encode([time, [store | {"token_ids": [5, "ab"]}], rank]))
    ]
    await world.read()
    assert world.router.view == prefixes_of(SYSTEM)


async def test_the_children_of_an_orphan_are_sought_in_newer_prompts_only(monkeypatch):
    world = late_start()
    for token in range(100, 200):
        world.ask([token])
    for length in range(1, 21):
        world.ask([*SYSTEM, *[5, 5] * length], seen=False)
    sought, hashes_of = [], world.prompts._hashes_of
    monkeypatch.setattr(world.prompts, "_hashes_of", lambda *a: sought.append(a) or hashes_of(*a))
    await world.read()
    assert (world.count("orphaned_blocks"), len(sought)) == (20, 100 * len(Layout))
