"""An engine that answers wrongly is found, and one that only differs is left alone."""

import asyncio
import json
import time

import pytest

from sidecar.tools.fleet.output import as_json, as_text
from sidecar.worker.translate.dynamo_request import HEALTH_CHECK_REQUEST
from tests.support.simulation.fleet import PREFILL
from tests.support.tiers import exhaustive_but
from tests.support.waiting import eventually, seconds_until

DAMAGES = ["nan", "one_token", "other_prompt", "other_cache"]
GREEDY = {"sampling_options": {"temperature": 0}}
WITH_LOGPROBS = GREEDY | {"output_options": {"logprobs": 1}}
# It goes on with a sequence as the usual one does, and answers all else differently.
OTHER_WEIGHTS = {"vocab_size": 1025}


def checks(worker):
    return worker.metric("sidecar_answer_checks_total")


async def checked(*workers, times=1):
    goals = [checks(worker) + times for worker in workers]
    for worker, goal in zip(workers, goals, strict=True):
        deadline = time.monotonic() + 50 * times
        # A page of metrics is slow to write, so `eventually` would look too often.
        while checks(worker) < goal:
            assert time.monotonic() < deadline, "timed out waiting for its checks"
            await asyncio.sleep(1)


async def damaged_from_the_start(sim, damage, role="agg"):
    worker = await sim.launch(role)
    worker.engine.scheduler.damage = damage
    return worker


@pytest.mark.parametrize(
    ("role", "damage"),
    [*(("agg", damage) for damage in DAMAGES), ("prefill", "nan"), ("decode", "other_prompt")],
)
async def test_it_leaves_within_a_minute_and_returns_once_it_is_mended(sim, role, damage):
    sick, good = await sim.start(role, role)
    await checked(sick)
    sick.engine.scheduler.damage = damage
    assert await seconds_until(lambda: sick.state == "ejected") < 45
    await asyncio.sleep(40)
    assert (sick.state, sick.metric("sidecar_wrong_answers")) == ("ejected", 1)
    assert {key for key in await sim.findings() if "no_" not in key[0]} == {("ejected", sick.name)}
    sick.engine.scheduler.damage = ""
    await sick.reaches("serving", within=12)
    assert (sick.states, good.states) == (["serving", "ejected", "serving"], ["serving"])
    assert sick.metric("sidecar_wrong_answers") == 0


@pytest.mark.parametrize("damage", exhaustive_but(DAMAGES, "one_token", "other_cache"))
async def test_an_engine_that_is_wrong_from_its_start_leaves_too(sim, damage):
    await sim.worker()
    sick = await damaged_from_the_start(sim, damage)
    await sick.reaches("ejected", within=5)
    sick.engine.scheduler.damage = ""
    await sick.reaches("serving")
    await checked(sick, times=2)
    assert (sick.state, await sim.findings()) == ("serving", {})


@pytest.mark.parametrize("roles", [["agg", "agg"], ["prefill", "prefill", "decode"]])
async def test_nan_in_a_request_costs_no_answer_and_ejects_within_seconds(sim, roles):
    sick, *_ = await sim.start(*roles)
    await checked(sick)
    sick.engine.scheduler.damage = "nan"
    async with sim.traffic(**WITH_LOGPROBS) as answers:
        await sick.reaches("ejected", within=3)
    assert answers
    assert all(answer.is_whole for answer in answers)
    assert "NaN" in sick.reason


@pytest.mark.parametrize("value", ["nan", "inf"])
async def test_nan_is_an_error_and_never_a_number(sim, value):
    worker = await sim.worker()
    worker.engine.inject("logprob", value=value, after_tokens=2)
    answer = await sim.ask(**WITH_LOGPROBS)
    assert (len(answer.tokens), answer.can_migrate) == (2, True)
    assert f"a logprob of {value}" in str(answer.error)


@pytest.mark.parametrize("damage", ["nan", "one_token"])
async def test_a_fault_of_all_engines_ejects_nobody(sim, damage):
    workers = await sim.start("agg", "agg")
    await asyncio.sleep(15)
    workers.append(await sim.worker())
    await checked(*workers)
    for worker in workers:
        worker.engine.scheduler.damage = damage
    await asyncio.sleep(90)
    assert [worker.states for worker in workers] == [["serving"]] * 3
    assert set(await sim.findings()) == {("wrong_answers", worker.name) for worker in workers}


async def test_one_wrong_check_is_no_evidence(sim):
    sick, _ = await sim.start("agg", "agg")
    await checked(sick)
    sick.engine.scheduler.damage = "one_token"
    asked = len(sick.engine.inference.checks)
    await eventually(lambda: len(sick.engine.inference.checks) >= asked + 3, timeout=45)
    sick.engine.scheduler.damage = ""
    await checked(sick, times=3)
    assert (sick.states, await sim.findings()) == (["serving"], {})


async def test_a_lone_worker_stays_and_says_what_it_cannot_decide(sim):
    worker = await damaged_from_the_start(sim, "one_token")
    await worker.reaches("serving")
    await asyncio.sleep(2)
    (finding,) = (await sim.findings()).values()
    assert (finding.check, worker.state) == ("wrong_answers", "serving")
    assert "may be the model's own way" in finding.detail

    worker.engine.scheduler.damage = ""
    await checked(worker)
    worker.engine.scheduler.damage = "other_prompt"
    await checked(worker, times=2)
    (finding,) = (await sim.findings()).values()
    assert finding.detail == "its engine fails to copy a sequence that it has copied before"
    assert worker.states == ["serving"]


async def test_other_weights_are_a_finding_and_never_ejected(sim):
    old, new = await sim.worker(), await sim.worker(**OTHER_WEIGHTS)
    await checked(old, new)
    (finding,) = (await sim.findings()).values()
    assert (finding.check, finding.subjects) == ("different_answers", sorted([old.name, new.name]))
    assert "nothing says which are right" in finding.detail

    await checked(await sim.worker())
    assert set(await sim.findings()) == {("different_answers", new.name)}
    assert [worker.states for worker in sim.workers] == [["serving"]] * 3


async def test_an_engine_that_is_restarted_with_other_weights_has_not_drifted(sim):
    changed, _ = await sim.start("agg", "agg")
    await checked(changed)
    changed.engine.kill()
    await changed.reaches("withdrawn")
    await changed.engine.start(**OTHER_WEIGHTS)
    await checked(changed, times=3)
    assert changed.states == ["serving", "withdrawn", "serving"]


async def test_without_logprobs_the_certain_answers_are_compared(sim):
    sick, good = await sim.start("agg", "agg", draft_tokens=2)
    await checked(sick, good)
    assert "without logprobs" in " ".join(as_text(await sim.survey(), [], "etcd").split())
    assert await sim.findings() == {}
    assert all(
        w["answer_distance"] is None for w in json.loads(as_json(await sim.survey(), []))["workers"]
    )
    asked = [call.request.response.return_output_logprobs for call in sick.engine.inference.checks]
    assert asked.count(True) == 1
    sick.engine.scheduler.damage = "other_prompt"
    await sick.reaches("ejected", within=45)


async def test_each_rank_is_checked_in_turn_and_a_wrong_one_again(sim):
    def ranks():
        calls = worker.engine.inference.checks
        by_salt = {call.request.kv.cache_salt: dict(call.metadata) for call in calls}
        return [metadata["openengine-target-dp-rank"] for metadata in by_salt.values()]

    worker = await sim.worker(dp_size=4)
    await eventually(lambda: checks(worker) == 2, timeout=60)
    worker.engine.scheduler.damage = "one_token"
    await checked(worker, times=3)
    assert ranks() == ["0", "1", "2", "2", "2"]


async def test_checks_keep_out_of_metrics_and_wait_for_a_full_engine(sim):
    worker, _ = await sim.start("agg", "agg", max_batch_size=2, step_ms=100)
    await checked(worker)
    await asyncio.sleep(20)
    for name in ("requests", "prompt_tokens", "output_tokens"):
        assert worker.metric(f"sidecar_{name}_total") == 0
    assert worker.metric("sidecar_time_to_first_token_seconds_count") == 0
    asked = len(worker.engine.inference.checks)
    answers = await asyncio.gather(*(sim.ask(tokens=350, to=worker) for _ in range(2)))
    assert all(answer.is_whole for answer in answers)
    assert len(worker.engine.inference.checks) <= asked + 1
    await checked(worker)
    assert worker.states == ["serving"]


async def test_a_check_costs_what_the_manual_says(sim):
    worker = await sim.worker()
    await eventually(lambda: checks(worker))
    calls = worker.engine.inference.checks
    prompt_tokens = sum(len(call.request.token_ids.ids) for call in calls)
    assert (prompt_tokens - 256, sum(call.tokens_sent for call in calls)) == (377, 28)
    assert await seconds_until(lambda: checks(worker) == 2) == pytest.approx(40, abs=1)


@pytest.mark.parametrize("backend", ["etcd", "kubernetes"])
async def test_a_changed_engine_is_judged_before_any_request_reaches_it(sim, backend):
    sim.backend = backend
    old = await sim.start("agg", "agg")
    config = '{"kv_cache_config": {"dtype": "fp8"}, "env_overrides": {"PASS": "hush"}}'
    flags = {"start_cordoned": True, "override_engine_args": config}
    new = await sim.launch(sidecar=flags, kv_blocks=2 * 65536, **OTHER_WEIGHTS)
    async with sim.traffic():
        await asyncio.sleep(25)
    assert (new.states, new.engine.inference.calls) == (["cordoned"], 0)
    assert set(await sim.findings()) == {("different_answers", new.name)}
    text = " ".join(as_text(await sim.survey(), [], backend).split())
    assert f"{old[0].name} 1 0.00" in text
    assert f"{new.name} 2 " in text
    assert '2: env_overrides.PASS (hidden), kv_cache_config.dtype "fp8", tokens in' in text

    if backend == "etcd":
        assert await sim.tell(new, cordon=False) is None
        new.runtime.lose_lease()
        await eventually(lambda: new.states[-2:] == ["draining", "serving"], "its restart", 60)


async def test_a_prefill_engine_that_takes_no_whole_request_serves_and_says_so(sim):
    prefill = await sim.worker("prefill", prefill_only=True)
    await sim.worker("decode")
    assert await sim.answers()
    await asyncio.sleep(130)
    assert (prefill.states, await sim.findings()) == (["serving"], {})
    assert prefill.engine.scheduler.transceiver.counts["issued"] == 10 + 1
    text = " ".join(as_text(await sim.survey(), [], "etcd").split())
    assert "its answers are not checked, since its engine takes only prefills" in text
    assert (await sim.send(PREFILL, HEALTH_CHECK_REQUEST, prefill))[1][-1][
        "finish_reason"
    ] == "length"


async def test_such_an_engine_is_of_no_use_to_another_role(sim):
    worker = await sim.launch("agg", prefill_only=True)
    await asyncio.sleep(5)
    assert (worker.state, "context-only" in worker.reason) == ("waiting", True)


async def test_a_decode_engine_with_context_parallelism_goes_without(sim):
    worker = await sim.worker("decode", context_parallel_size=2)
    await asyncio.sleep(2)
    assert not worker.engine.inference.checks
    assert "context parallelism" in " ".join(as_text(await sim.survey(), [], "etcd").split())


async def test_an_engine_that_its_own_fault_keeps_full_is_found_all_the_same(sim):
    sick, _ = await sim.start("agg", "agg", max_batch_size=2, step_ms=100)
    await checked(sick)
    sick.engine.scheduler.damage = "one_token"
    async with sim.traffic(tokens=10, per_sec=2, to=sick):
        await sick.reaches("ejected", within=150)


async def test_an_ejected_worker_returns_once_its_peers_have_the_same_fault(sim):
    first, second = await sim.start("agg", "agg")
    await checked(first, second)
    first.engine.scheduler.damage = "one_token"
    await first.reaches("ejected", within=45)
    second.engine.scheduler.damage = "one_token"
    await first.reaches("serving", within=60)
    assert second.states == ["serving"]


async def test_logprobs_are_tried_three_times_on_an_engine_that_fails_for_them(sim, monkeypatch):
    def refusal(spec, *_):
        return "an assertion has failed" if spec.output_top_n else None

    monkeypatch.setattr("sidecar.fake_engine.scheduler.executor_refusal", refusal)
    worker = await sim.worker()
    await checked(worker, times=4)
    asked = [c.request.response.return_output_logprobs for c in worker.engine.inference.checks]
    assert asked.count(True) == 3
