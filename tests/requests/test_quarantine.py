"""A request that hurts engines is found and blocked, and no other request is."""

import asyncio
import time

import pytest

from sidecar.dynamo_io.errors import Refused
from sidecar.worker.membership import suspects
from tests.support.tiers import exhaustive_but
from tests.support.waiting import eventually

SYSTEM_PROMPT = [20] * 50
POISON = [*SYSTEM_PROMPT, 777]
OTHERS = [[*SYSTEM_PROMPT, token] for token in range(10, 700)]


async def fleet_with(sim, kind, roles=("agg",) * 4, hurt="agg", sidecar=None, **fault):
    workers = await sim.start(*roles, sidecar=sidecar)
    for worker, role in zip(workers, roles, strict=True):
        if role == hurt:
            worker.engine.inject(kind, prompt_has=777, times=10**6, **fault)
    return workers


def deaths(workers):
    return sum(worker.engine.scheduler.crashed.is_set() for worker in workers)


def blocks(workers):
    return [worker.metric("sidecar_blocked_requests") for worker in workers]


def is_blocked(answer):
    return isinstance(answer.error, Refused) and "is blocked for" in str(answer.error)


async def send_again_and_again(sim, times=10, prompt=POISON, **options):
    answers = []
    for _ in range(times):
        answers.append(await sim.ask(prompt, tokens=12, **options))
        await asyncio.sleep(0.5)
    return answers


@pytest.mark.parametrize("backend", ["etcd", "kubernetes"])
@pytest.mark.parametrize("migration_limit", exhaustive_but([0, 3], 3))
@pytest.mark.parametrize(("after_tokens", "most"), [(0, 2), (4, 3)], ids=["at once", "mid-answer"])
async def test_it_ends_few_engines_and_then_gets_a_400(
    sim, backend, migration_limit, after_tokens, most
):
    sim.backend, sim.migration_limit = backend, migration_limit
    workers = await fleet_with(sim, "crash", after_tokens=after_tokens)
    async with sim.traffic(*OTHERS, per_sec=30, tokens=20) as others:
        await asyncio.sleep(1)
        answers = await send_again_and_again(sim)
    assert (deaths(workers), all(map(is_blocked, answers[3:]))) == (most, True)
    assert not any(map(is_blocked, others))
    assert not migration_limit or sum(a.is_whole for a in others) >= 0.99 * len(others)
    assert set(blocks(workers)) <= {1} or backend == "kubernetes"


@pytest.mark.parametrize("hurt", ["prefill", "decode"])
async def test_one_that_ends_a_leg_is_refused_before_its_prefill(sim, hurt):
    sim.migration_limit = 3
    roles = [hurt] * 4 + ["prefill" if hurt == "decode" else "decode"]
    workers = await fleet_with(sim, "crash", roles, hurt)
    async with sim.traffic(*OTHERS, per_sec=10) as others:
        assert all(map(is_blocked, (await send_again_and_again(sim, 4))[1:]))
    assert (deaths(workers), all(answer.is_whole for answer in others)) == (2, True)
    calls = [worker.engine.inference.calls for worker in workers]
    assert is_blocked(await sim.ask(POISON))
    assert [worker.engine.inference.calls for worker in workers] == calls


@pytest.mark.parametrize("migration_limit", [0, 3])
async def test_it_fails_two_batches_at_most(sim, migration_limit):
    sim.migration_limit = migration_limit
    workers = await fleet_with(sim, "batch_error")
    async with sim.traffic(*OTHERS, per_sec=30, tokens=30) as others:
        await asyncio.sleep(1)
        answers = await send_again_and_again(sim)
    assert sum(worker.engine.scheduler.failed_batches for worker in workers) == 2
    assert (is_blocked(answers[-1]), blocks(workers)) == (True, [1] * 4)
    assert not migration_limit or all(answer.is_whole for answer in others)


@pytest.mark.parametrize("patience", [1, 100])
async def test_one_that_hangs_engines_is_blocked_even_if_its_client_does_not_wait(sim, patience):
    workers = await fleet_with(sim, "hang", ("agg",) * 6)
    async with sim.traffic(*OTHERS, per_sec=6):
        for _ in range(4):
            await asyncio.wait([answer := sim.ask(POISON)], timeout=patience)
            answer.cancel()
            await asyncio.sleep(5)
    assert sum(worker.engine.scheduler.wedged for worker in workers) == 2
    assert is_blocked(answer.result())


async def test_one_that_only_makes_engines_pause_is_served_and_not_blocked(sim):
    workers = await fleet_with(sim, "hang")
    answer = sim.ask(POISON)
    await eventually(lambda: sum(worker.state == "ejected" for worker in workers) == 2)
    await asyncio.sleep(1)
    for worker in workers:
        worker.engine.mend()
    assert (await answer).is_whole
    await eventually(lambda: blocks(workers) == [0] * 4, timeout=3)


async def test_copies_that_come_together_take_turns_across_the_fleet(sim):
    workers = await fleet_with(sim, "crash", after_tokens=50)
    await sim.ask(POISON, tokens=99)
    await asyncio.sleep(1.5)
    survivors = [worker for worker in workers if not deaths([worker])]
    copies = [sim.ask(POISON, tokens=99, to=worker) for worker in survivors]
    await asyncio.wait(copies, return_when="FIRST_COMPLETED")
    assert deaths(workers) == 2


async def test_a_lone_worker_blocks_it_after_its_engines_second_death(sim):
    (worker,) = await fleet_with(sim, "crash", ["agg"])
    answers = []
    for _ in range(3):
        answers.append(await sim.ask(POISON))
        await asyncio.sleep(1)
        worker.engine.kill()
        await worker.engine.start()
        worker.engine.inject("crash", prompt_has=777)
        await asyncio.sleep(5)
    assert list(map(is_blocked, answers)) == [False, True, True]


@pytest.mark.parametrize("gap_secs", [0, 0.02, 0.5])
async def test_two_engines_that_die_by_themselves_block_nothing(sim, gap_secs):
    sim.migration_limit = 3
    workers = await sim.start(*["agg"] * 4, step_ms=100)
    streams = [sim.ask(prompt, 30, to=workers[n % 2]) for n, prompt in enumerate(OTHERS[:64])]
    await asyncio.sleep(1)
    streams += [sim.ask(prompt, 30, to=workers[0]) for prompt in OTHERS[-3:]]
    await asyncio.sleep(0.01)
    began = time.monotonic()
    for worker in workers[:2]:
        worker.engine.kill()
        await asyncio.sleep(gap_secs)
    assert all(answer.is_whole for answer in await asyncio.gather(*streams))
    assert (time.monotonic() - began < 10, blocks(workers)) == (True, [0] * 4)


async def blocked_fleet(sim, **sidecar):
    workers = await fleet_with(sim, "crash", sidecar=sidecar)
    assert is_blocked(await sim.ask(POISON, routing={"cache_salt": "one"}))
    for worker in workers:
        worker.engine.mend()
    await asyncio.sleep(2)
    return [worker for worker in workers if not deaths([worker])]


async def ask_again(sim, worker=None):
    return await sim.ask(POISON, to=worker, routing={"cache_salt": "one"})


@pytest.mark.parametrize(
    "other",
    [
        {"prompt": OTHERS[0], "routing": {"cache_salt": "one"}},
        {"prompt": POISON, "routing": {"cache_salt": "two"}},
        {"prompt": POISON, "routing": {"cache_salt": "one"}, "sampling_options": {"seed": 1}},
    ],
    ids=["prompt", "salt", "option"],
)
async def test_a_request_that_differs_is_served(sim, other):
    await blocked_fleet(sim)
    assert (await sim.ask(**other)).is_whole
    assert is_blocked(await ask_again(sim))


async def test_a_block_reaches_newcomers_outlasts_restarts_and_ends_in_time(sim):
    survivors = await blocked_fleet(sim, block_secs=200)
    assert is_blocked(await ask_again(sim, await sim.worker()))
    for worker in sim.workers:
        sim.dynamo.revoke_lease(worker.id)
    await eventually(lambda: all(w.states.count("serving") == 2 for w in survivors), timeout=120)
    assert is_blocked(await ask_again(sim, survivors[0]))
    sim.clock.jump(200)
    await asyncio.sleep(15)
    assert (await ask_again(sim)).is_whole


async def test_status_tells_of_a_block_and_an_operator_lifts_it_everywhere(sim):
    survivors = await blocked_fleet(sim)
    block_id = str((await ask_again(sim)).error).split()[-1]
    assert f"unblock {block_id}" in (await sim.findings())["blocked",].remedy
    await sim.tell(survivors[0], unblock=block_id)
    assert (await ask_again(sim, survivors[1])).is_whole
    assert blocks(sim.workers) == [0] * 4


async def test_only_so_many_are_blocked(sim, monkeypatch):
    monkeypatch.setattr("sidecar.worker.requests.quarantine.MAX_BLOCKS", 2)
    workers = await fleet_with(sim, "batch_error")
    async with sim.traffic(*OTHERS, per_sec=30, tokens=30):
        for token in range(10, 14):
            await asyncio.sleep(1)
            await sim.ask([*POISON, token])
    assert blocks(workers) == [2] * 4


async def test_sidecars_share_no_prompt(sim, monkeypatch):
    told = []
    ask_sidecar = suspects.ask_sidecar
    monkeypatch.setattr(suspects, "ask_sidecar", lambda *a: told.append(a[2]) or ask_sidecar(*a))
    await blocked_fleet(sim)
    assert ("is_blocked=True" in str(told), "20, 20" in str(told)) == (True, False)


async def test_in_a_quiet_fleet_errors_that_add_up_to_a_death_are_a_strike(sim):
    workers = await fleet_with(sim, "batch_error", message="CUDA error: launch failed")
    answers = await send_again_and_again(sim)
    assert (deaths(workers), is_blocked(answers[-1])) == (2, True)


@pytest.mark.parametrize("room", [{"max_batch_size": 2}, {"kv_blocks": 59}], ids=str)
async def test_one_that_only_queued_in_two_engines_that_died_is_not_blocked(sim, room):
    workers = await sim.start(*["agg"] * 3, **room)
    await asyncio.sleep(2)
    for worker in workers:
        for prompt in OTHERS[:2]:
            sim.ask(prompt, 900, to=worker)
    await asyncio.sleep(0.5)
    queued = sim.ask(POISON, to=workers[0])
    await asyncio.sleep(0.5)
    workers[0].engine.kill()
    await asyncio.sleep(1.5)
    (holder,) = (worker for worker in workers[1:] if worker.engine.scheduler.queued)
    holder.engine.kill()
    assert ((await queued).can_migrate, blocks(workers)) == (True, [0] * 3)


async def test_a_later_failure_of_another_request_lifts_no_block(sim):
    workers = await fleet_with(sim, "batch_error")
    streams = [sim.ask(OTHERS[n], 200, to=worker) for n, worker in enumerate(workers)]
    await asyncio.sleep(0.2)
    assert is_blocked(await sim.ask(POISON))
    await asyncio.gather(*streams, asyncio.sleep(15))
    await send_again_and_again(sim, 8, [777])
    assert blocks(workers) == [1] * 4


async def test_workers_that_spell_the_models_path_differently_share_blocks(sim, tmp_path):
    workers = []
    for name in "abc":
        (tmp_path / name).symlink_to(sim.model)
        workers.append(await sim.worker(sidecar={"model_path": tmp_path / name}))
        workers[-1].engine.inject("crash", prompt_has=777)
    assert is_blocked(await sim.ask(POISON))
    assert blocks(workers) == [1] * 3
