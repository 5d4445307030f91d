"""A request that fails for its engine's sake before its first token goes once to a peer."""

import asyncio

import pytest
from grpc import StatusCode

from sidecar.dynamo_io.errors import Failed, Overloaded, Refused
from tests.support.waiting import eventually

CUDA = {"kind": "error", "message": "CUDA error: an illegal memory access", "times": 10**6}
FULL = {"kind": "status", "code": "UNAVAILABLE", "message": "the queue is full", "times": 10**6}


def calls(*workers):
    return [worker.engine.inference.calls for worker in workers]


@pytest.mark.parametrize("fault", [CUDA, FULL, {"kind": "cut"}], ids=["error", "full", "cut"])
@pytest.mark.parametrize(
    "options",
    [{}, {"sampling_options": {"n": 2}}, {"routing": {"cache_salt": "a", "dp_rank": 1}}],
    ids=str,
)
async def test_the_peer_gets_the_very_same_request(sim, fault, options):
    sick, good = await sim.start("agg", "agg", dp_size=2)
    sick.engine.inject(**fault)
    assert (await sim.ask([10, 300, 1000], to=sick, **options)).is_whole
    (ours,), (theirs,) = (worker.engine.requests for worker in (sick, good))
    ours.request.extra.fields.pop("conversation_id", None)
    assert (ours.request, theirs.metadata) == (theirs.request, [])
    assert sick.metric("sidecar_requests_total", outcome="passed_on") == 1
    assert good.metric("sidecar_requests_total", outcome="completed") == 1


@pytest.mark.parametrize("key", ["backend_instance_id", "decode_worker_id"])
async def test_a_pinned_request_stays(sim, key):
    sick, good = await sim.start("agg", "agg")
    sick.engine.inject(**CUDA)
    assert isinstance((await sim.ask(to=sick, routing={key: sick.id})).error, Failed)
    assert calls(good) == [0]


@pytest.mark.parametrize("limit", ["taints", "ids"])
async def test_it_goes_only_where_the_router_could_have_sent_it(sim, limit):
    sick, allowed, barred = await sim.start(*["agg"] * 3)
    for worker in (sick, allowed):
        await worker.set_taints("eu")
    routing = {
        "taints": {"routing_constraints": {"required_taints": ["eu"]}},
        "ids": {"allowed_worker_ids": [sick.id, allowed.id]},
    }
    sick.engine.inject(**CUDA)
    assert await sim.answers(4, to=sick, routing=routing[limit])
    assert calls(allowed, barred) == [4, 0]


async def test_it_is_passed_on_once_however_often_it_migrates(sim):
    workers = await sim.start(*["agg"] * 3)
    sim.migration_limit = 3
    for worker in workers:
        worker.engine.inject(**FULL)
    assert isinstance((await sim.ask()).error, Overloaded)
    passed = [worker.metric("sidecar_passed_on_total", cause="overload") for worker in workers]
    assert (sum(passed), sum(calls(*workers))) == (1, 5)


async def test_a_full_engines_refusals_need_no_budget_and_skip_a_full_peer(sim):
    full, also_full, _ = await sim.start(*["agg"] * 3)
    for worker in (full, also_full):
        worker.engine.inject(**FULL)
    async with sim.traffic(to=full, per_sec=50) as answers:
        await asyncio.sleep(4)
    assert sum(answer.is_whole for answer in answers) > 0.9 * len(answers) > 150


async def test_a_peer_that_has_failed_is_avoided(sim):
    sick, also_sick, _ = await sim.start(*["agg"] * 3, sidecar={"ejection": "false"})
    for worker in (sick, also_sick):
        worker.engine.inject(**CUDA)
    answers = [await sim.ask(to=sick) for _ in range(30)]
    assert (sum(answer.is_whole for answer in answers), calls(also_sick)) == (29, [1])


async def test_a_peers_refusal_reaches_the_client(sim):
    sick, good = await sim.start("agg", "agg")
    sick.engine.inject(**CUDA)
    good.engine.inject("error", message="Token ID out of range")
    error = (await sim.ask(to=sick)).error
    assert (type(error), "Token ID out of range" in str(error)) == (Refused, True)


@pytest.mark.parametrize("fails_on", ["first", "peer"])
async def test_after_the_first_token_it_migrates_and_no_token_comes_twice(sim, fails_on):
    first, peer = await sim.start("agg", "agg")
    sim.migration_limit = 1
    if fails_on == "peer":
        first.engine.inject("error")
    {"first": first, "peer": peer}[fails_on].engine.inject("error", after_tokens=3)
    assert (await sim.ask(tokens=9, to=first)).is_whole
    assert sum(calls(first, peer)) == 2 + (fails_on == "peer")


async def passed_on_and_streaming(sim, **sidecar):
    sick, good = await sim.start("agg", "agg", sidecar=sidecar)
    sick.engine.inject("error")
    answer = sim.ask(tokens=4000, to=sick)
    await eventually(lambda: any(call.tokens_sent > 20 for call in good.engine.requests))
    return sick, good, answer


async def test_a_cancellation_follows_it(sim):
    sick, good, answer = await passed_on_and_streaming(sim)
    (shown,) = (await sick.http("/requests"))[1]["open"]
    assert (shown["state"], shown["waits_for"], shown["output_tokens"] > 9) == (
        "passed_on",
        "peer",
        True,
    )
    answer.cancel()
    await asyncio.sleep(0.3)
    assert good.engine.requests[-1].outcome == "cancelled"
    assert sick.metric("sidecar_requests_total", outcome="cancelled") == 1


async def test_it_outlives_the_engine_that_failed_it(sim):
    sick, _, answer = await passed_on_and_streaming(sim)
    sick.engine.kill()
    assert (await answer).is_whole


async def test_a_drain_waits_for_it_and_then_lets_it_migrate(sim):
    sick, good, answer = await passed_on_and_streaming(sim, drain_timeout_secs=3)
    sick.terminate()
    assert (await sick.exits(), (await answer).can_migrate) == (0, True)
    assert len(answer.result().tokens) > 300
    await eventually(lambda: not good.engine.open_requests, timeout=1)


async def test_a_prefill_is_passed_on_and_its_handoff_is_claimed(sim):
    sick, good, _ = await sim.start("prefill", "prefill", "decode")
    sick.engine.inject(**CUDA)
    leg = await sim.prefill({"token_ids": [10, 11], "stop_conditions": {"max_tokens": 4}}, sick)
    assert (await sim.ask(**leg)).is_whole
    assert (good.metric("sidecar_handoffs_total", outcome="issued"), good.engine.held_sessions) == (
        1,
        0,
    )


@pytest.mark.parametrize(
    ("fault", "is_passed"), [(FULL, True), (CUDA, False)], ids=["full", "error"]
)
async def test_a_decode_leg_moves_only_if_the_engine_has_not_taken_it(sim, fault, is_passed):
    prefill, sick, good = await sim.start("prefill", "decode", "decode")
    sick.engine.inject(**fault | {"times": 1})
    answer = await sim.ask(to=sick)
    await asyncio.sleep(1)
    assert (answer.is_whole, answer.can_migrate, calls(good)) == (
        is_passed,
        not is_passed,
        [is_passed],
    )
    assert prefill.engine.held_sessions == 0
    assert [w.engine.scheduler.transceiver.counts["bad_claims"] for w in (sick, good)] == [0, 0]


async def test_after_a_pause_of_the_sidecar_a_request_waits_to_hear_that_its_client_left(sim):
    worker = await sim.worker()
    await asyncio.sleep(1)
    sim.clock.jump(5)
    left, stayed = sim.ask(), sim.ask()
    await asyncio.sleep(0.05)
    left.cancel()
    assert ((await stayed).is_whole, calls(worker)) == (True, [1])


async def test_a_decode_leg_that_is_refused_after_its_client_has_left_is_released(sim):
    prefill, decode = await sim.start("prefill", "decode")
    leg = await sim.prefill({"token_ids": [10, 11], "stop_conditions": {"max_tokens": 4}})
    decode.engine.inject("error", message="Token ID out of range")
    decode.engine.server.runs.clear()
    answer = sim.ask(**leg)
    await asyncio.sleep(0.1)
    answer.cancel()
    await asyncio.sleep(0.3)
    decode.engine.server.runs.set()
    await eventually(lambda: decode.metric("sidecar_handoffs_total", outcome="released"), timeout=3)
    assert prefill.engine.held_sessions == 0


async def test_retries_on_a_connection_that_is_lost_do_not_use_up_the_budget(sim):
    sick, peer = await sim.start("agg", "agg")
    sim.migration_limit = 3
    sick.engine.inject(**CUDA)
    peer.engine.inject("stall", after_tokens=0, times=16)
    answers = []
    for token in range(10, 26):
        answers.append(sim.ask([token], to=sick))
        await asyncio.sleep(0.2)
    await eventually(lambda: calls(peer) == [16])
    await asyncio.sleep(2)
    sick.engine.mend()
    for call in list(peer.engine.server.calls):
        call.end(StatusCode.UNAVAILABLE, "Socket closed")
    assert [answer.error for answer in await asyncio.gather(*answers)] == [None] * 16
