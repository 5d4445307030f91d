"""When decode claims a handoff, when it releases one, and when it must leave it alone."""

import asyncio
from contextlib import asynccontextmanager
from unittest.mock import AsyncMock

import pytest
from dynamo.runtime import Context

from sidecar.fake_engine import Fault
from sidecar.worker.requests import legs
from sidecar.worker.requests.engine_checks import EngineChecks
from sidecar.worker.translate.errors import KNOWN_ERRORS
from tests.support.simulation.fleet import SenderOnTheLoop
from tests.support.simulation.grpc_calls import Network
from tests.support.waiting import eventually, seconds_until
from tests.support.worker import running_worker

PROMPT = [10] * 100
REFUSED_BY_US = {"stop_conditions": {"min_tokens": 9999}}


@pytest.fixture(autouse=True)
async def _in_memory(clock, monkeypatch):
    Network(monkeypatch)
    monkeypatch.setattr("sidecar.worker.requests.egress._SenderThreads", SenderOnTheLoop)
    monkeypatch.setenv("DYN_SIDECAR_GRPC_TRANSPORT", "grpcio")


@asynccontextmanager
async def pair(*flags, prefill_options=None, **options):
    prefill_options = {"transceiver": "python", "modalities": "image", **(prefill_options or {})}
    options = {"transceiver": "python", "modalities": "image", **options}
    async with (
        running_worker(
            "--disaggregation-mode=prefill", "--enable-multimodal", **prefill_options
        ) as prefill,
        running_worker("--disaggregation-mode=decode", *flags, **options) as decode,
    ):
        yield prefill, decode


async def prefilled(prefill, **fields):
    """The fields of the decode request that follows a prefill."""
    fields = {"token_ids": PROMPT, **fields}
    (chunk,) = await prefill.ask(**fields)
    return {**fields, "prefill_result": {"disaggregated_params": chunk["disaggregated_params"]}}


def held(worker):
    return len(worker.engine.scheduler.transceiver.held)


async def settled(decode):
    await decode.assert_nothing_left()
    return decode.handoffs


async def test_a_release_is_minimal_and_keeps_tokens_salt_and_media():
    async with pair("--enable-multimodal") as (prefill, decode):
        fields = await prefilled(
            prefill,
            routing={"cache_salt": "s"},
            multi_modal_data={"image_url": [{"Url": "data:image/png;base64,aGk="}]},
            sampling_options={"temperature": 0.5},
            **REFUSED_BY_US,
        )
        (chunk,) = await decode.ask(Context("mine"), **fields)
        assert "min_tokens" in chunk["error"]["message"]
        assert (await settled(decode), held(prefill)) == ({"released": 1}, 0)
        assert prefill.handoffs == {"issued": 1}
        (asked,) = decode.engine.requests
        sent = {field.name for field, _ in asked.request.ListFields()}
        assert sent == {"request_id", "model", "token_ids", "stopping", "kv", "media", "extra"}
        assert asked.request.kv.cache_salt == "s"
        assert (asked.request.stopping.max_tokens, asked.request.request_id != "mine") == (1, True)
        assert not [key for key, _ in asked.metadata if key.startswith("openengine-")]


async def test_the_client_is_answered_before_the_release_is_through():
    async with pair(prefill_options={"transfer_ms": 10**6}) as (prefill, decode):
        (chunk,) = await decode.ask(**await prefilled(prefill, **REFUSED_BY_US))
        assert ("error" in chunk, held(prefill), decode.requests.is_idle) == (True, 1, False)


@pytest.mark.parametrize(
    ("fault", "calls", "outcome"),
    [
        (Fault("status", code="INVALID_ARGUMENT"), 2, "released"),
        (Fault("status", code="UNIMPLEMENTED"), 2, "released"),
        (Fault("status", code="INVALID_ARGUMENT", times=2), 2, "abandoned"),
        (Fault("status", code="INVALID_ARGUMENT", after_tokens=1), 1, "claimed"),
        (Fault("status", code="FAILED_PRECONDITION"), 2, "released"),
        (Fault("status", code="UNAVAILABLE"), 1, "abandoned"),
        (Fault("status", code="CANCELLED"), 1, "abandoned"),
        (Fault("status", message="Received RST_STREAM with error code 2"), 1, "abandoned"),
        (Fault("status", message="words of a later version"), 2, "released"),
        (Fault("error", message="words of a later version"), 2, "released"),
        (Fault("status", code="UNAVAILABLE", message="The queue is full", times=3), 4, "released"),
        (Fault("error", message="Request 7 timed out"), 1, "abandoned"),
        (Fault("error", message="Error in kv cache transfer"), 1, "abandoned"),
        (Fault("error", message="Token ID out of range", after_tokens=1), 1, "claimed"),
        (Fault("error", code="INVALID_ARGUMENT"), 2, "released"),
    ],
)
async def test_any_failure_before_the_transfer_is_followed_by_a_release(fault, calls, outcome):
    async with pair() as (prefill, decode):
        decode.engine.inject(fault)
        await decode.ask(**await prefilled(prefill))
        await eventually(lambda: decode.handoffs)
        assert (await settled(decode), len(decode.engine.requests)) == ({outcome: 1}, calls)
        assert held(prefill) == (outcome == "abandoned")


@pytest.mark.parametrize("known", KNOWN_ERRORS, ids=lambda known: known.text)
async def test_the_table_of_known_errors_decides_on_the_release(known):
    kind = "error" if known.code == "INTERNAL" else "status"
    async with pair() as (prefill, decode):
        decode.engine.inject(Fault(kind, code=known.code, message=known.text.replace("*", "1")))
        await decode.ask(**await prefilled(prefill))
        outcome = "released" if known.before_transfer else "abandoned"
        assert (await settled(decode), held(prefill)) == ({outcome: 1}, not known.before_transfer)


@pytest.mark.parametrize("refused", [{}, REFUSED_BY_US])
async def test_the_salt_for_prompt_logprobs_travels_with_the_handoff(refused):
    cpp = {"transceiver": "cpp"}
    async with pair(prefill_options=cpp, **cpp) as (prefill, decode):
        options = {
            "output_options": {"prompt_logprobs": 0},
            "routing": {"cache_salt": "tenant"},
            "extra_args": {"nvext": {"extra_fields": ["prompt_logprobs"]}},
        }
        await decode.ask(**await prefilled(prefill, **options), **refused)
        await settled(decode)
        salts = {w.engine.requests[0].request.kv.cache_salt for w in (prefill, decode)}
        assert (len(salts), "tenant" in salts, held(prefill)) == (1, False, 0)


@pytest.mark.parametrize(
    ("flags", "options", "limits"),
    [
        (["--release-handoffs=false"], {}, {}),
        ([], {"max_seq_len": 100}, {}),
        ([], {}, {"MAX_OPEN_RELEASES": 0}),
    ],
)
async def test_no_release_is_sent(monkeypatch, flags, options, limits):
    for name, value in limits.items():
        monkeypatch.setattr(legs, name, value)
    async with pair(*flags, **options) as (prefill, decode):
        await decode.ask(**await prefilled(prefill, **REFUSED_BY_US))
        assert (await settled(decode), decode.engine.requests) == ({"abandoned": 1}, [])


async def test_a_prompt_past_only_the_sidecars_window_can_be_released():
    async with pair("--context-length=50") as (prefill, decode):
        await decode.ask(**await prefilled(prefill))
        assert (await settled(decode), held(prefill)) == ({"released": 1}, 0)


@pytest.mark.parametrize(("first", "outcome"), [({}, "claimed"), (REFUSED_BY_US, "released")])
async def test_a_session_is_used_at_most_once(first, outcome):
    async with pair() as (prefill, decode):
        fields = await prefilled(prefill)
        await decode.ask(**fields, **first)
        await decode.ask(**fields, **REFUSED_BY_US)
        assert await settled(decode) == {outcome: 1, "abandoned": 1}
        assert len(decode.engine.requests) == 1


async def test_a_handoff_that_is_not_valid_never_reaches_the_engine():
    async with pair() as (_, decode):
        (chunk,) = await decode.ask(prefill_result={"disaggregated_params": {"session_id": "1"}})
        assert "transfer_backend" in chunk["error"]["public"]["message"]
        assert (await settled(decode), decode.engine.requests) == ({"abandoned": 1}, [])


@pytest.mark.parametrize("when", ["before arrival", "queued", "task cancelled"])
async def test_a_cancelled_decode_still_claims_and_then_aborts(when):
    async with pair(step_ms=5) as (prefill, decode):
        fields = await prefilled(prefill, stop_conditions={})
        context, scheduler = Context("mine"), decode.engine.scheduler
        scheduler.wedged = True
        if when == "before arrival":
            context.stop_generating()
        asking = decode.ask(context, **fields)
        await eventually(lambda: scheduler.queued)
        asking.cancel() if when == "task cancelled" else context.stop_generating()
        await asyncio.wait([asking])
        assert (decode.pool.loads, decode.engine.aborts, held(prefill)) == ([1], [], 1)
        scheduler.wedged = False
        scheduler.wake()
        assert (await settled(decode), held(prefill)) == ({"claimed": 1}, 0)
        assert decode.engine.aborts == ["mine"]


THREE_SECS = '--override-engine-args={"cache_transceiver_config": {"kv_transfer_timeout_ms": 3000}}'


@pytest.mark.parametrize(("flags", "secs"), [([], 60), ([THREE_SECS], 3)])
async def test_the_wait_for_the_first_event_has_the_engines_limit(flags, secs):
    async with pair(*flags) as (prefill, decode):
        decode.engine.scheduler.wedged = True
        context = Context()
        context.stop_generating()
        await decode.ask(context, **await prefilled(prefill))
        assert await seconds_until(lambda: decode.handoffs) == pytest.approx(secs, abs=0.2)
        assert await settled(decode) == {"abandoned": 1}


@pytest.mark.parametrize(("queued_secs", "outcome"), [(19, "released"), (21, "abandoned")])
async def test_a_release_is_sent_only_in_the_first_third_of_the_timeout(queued_secs, outcome):
    async with pair() as (prefill, decode):
        decode.engine.scheduler.wedged = True
        asking = decode.ask(**await prefilled(prefill))
        await asyncio.sleep(queued_secs)
        (job,) = decode.engine.scheduler.queued
        job.fail("words of a later version")
        decode.engine.scheduler.wedged = False
        await asking
        assert (await settled(decode), held(prefill)) == ({outcome: 1}, outcome == "abandoned")


async def test_a_release_that_finds_the_engine_full_is_tried_for_that_third():
    async with pair() as (prefill, decode):
        full = Fault("status", code="UNAVAILABLE", message="The queue is full", times=10**6)
        decode.engine.inject(full)
        await decode.ask(**await prefilled(prefill))
        assert await seconds_until(lambda: decode.handoffs) == pytest.approx(20, abs=1)
        assert await settled(decode) == {"abandoned": 1}


async def test_clients_that_leave_in_every_phase_leave_no_block_held():
    async def leave_after(seconds):
        context = Context()
        asyncio.get_running_loop().call_later(seconds, context.stop_generating)
        (chunk,) = await prefill.ask(context, token_ids=PROMPT)
        # Dynamo sends a handoff on, although its client has gone.
        if params := chunk.get("disaggregated_params"):
            leg = {"prefill_result": {"disaggregated_params": params}, "stop_conditions": {}}
            await decode.ask(context, token_ids=PROMPT, **leg)

    slow = {"step_ms": 200, "transfer_ms": 200}
    async with pair(prefill_options=slow, step_ms=50, max_batch_size=8) as (prefill, decode):
        await asyncio.gather(*(leave_after(step / 40) for step in range(60)))
        assert (set(await settled(decode)), held(prefill)) == ({"claimed"}, 0)
        sent = [call.tokens_sent for call in decode.engine.requests]
        assert (len(sent) < 60, min(sent), max(sent) > 3) == (True, 1, True)


@pytest.mark.parametrize("who", ["prefill", "decode without a handoff", "decode after a token"])
async def test_every_other_request_cancels_at_once(who):
    async with pair() as (prefill, decode):
        worker = prefill if who == "prefill" else decode
        sent = int(who == "decode after a token")
        fields = await prefilled(prefill) if sent else {}
        worker.engine.scheduler.wedged = not sent
        worker.engine.inject(Fault("stall", after_tokens=sent))
        context = Context("mine")
        asking = worker.ask(context, **fields)
        await eventually(lambda: [asked.tokens_sent for asked in worker.engine.requests] == [sent])
        context.stop_generating()
        await asking
        await worker.assert_nothing_left()
        assert worker.engine.aborts == ["mine"]


@pytest.mark.parametrize("change", [{"token_ids": [11] * 100}, {"routing": {"cache_salt": "s"}}])
async def test_the_fake_engine_refuses_a_claim_for_other_content(change):
    cpp = {"transceiver": "cpp"}
    async with pair(prefill_options=cpp, **cpp) as (prefill, decode):
        *_, chunk = await decode.ask(**{**await prefilled(prefill), **change})
        assert ("differ from the prefill's" in chunk["error"]["message"], held(prefill)) == (
            True,
            1,
        )


async def test_the_fake_engine_refuses_a_second_claim_and_expires_sessions():
    async with pair() as (prefill, decode):
        used, unclaimed = await prefilled(prefill), await prefilled(prefill)
        await decode.ask(**used)
        assert await seconds_until(lambda: not held(prefill)) == pytest.approx(60, abs=0.2)
        assert prefill.engine.scheduler.pools[0].used == 0
        for fields in (used, unclaimed):
            *_, chunk = await decode.ask(**fields)
            assert "unknown, used or expired" in chunk["error"]["message"]


async def test_a_malformed_request_counts_its_handoff_as_lost():
    async with pair() as (prefill, decode):
        await decode.ask(**await prefilled(prefill), sampling_options={"n": 0})
        assert (await settled(decode), decode.engine.requests) == ({"abandoned": 1}, [])


async def test_min_p_on_a_speculative_decode_engine_is_a_400_and_is_released():
    async with pair(generation="1.3", modalities="", draft_tokens=2) as (prefill, decode):
        (chunk,) = await decode.ask(**await prefilled(prefill, sampling_options={"min_p": 0.1}))
        assert "min_p" in chunk["error"]["public"]["message"]
        assert (await settled(decode), held(prefill)) == ({"released": 1}, 0)


def constrained(**guided):
    return {"sampling_options": {"guided_decoding": guided}}


def guided_pair(**prefill_options):
    backend = {"guided_backend": "xgrammar"}
    return pair(prefill_options=backend | prefill_options, **backend)


async def test_a_broken_constraint_that_passes_prefill_is_refused_and_released():
    async with guided_pair(draft_tokens=2) as (prefill, decode):
        (chunk,) = await decode.ask(**await prefilled(prefill, **constrained(regex="(a")))
        assert "correct the constraint" in chunk["error"]["public"]["message"]
        assert (await settled(decode), held(prefill)) == ({"released": 1}, 0)
        assert decode.engine.scheduler.ready


async def test_a_large_constraint_serves_on_both_legs_and_one_that_is_too_large_is_released():
    few, many = (constrained(choice=[f"w{n}" for n in range(count)]) for count in (1000, 20_000))
    async with guided_pair() as (prefill, decode):
        leg = await prefilled(prefill, **few)
        assert (await decode.ask(**leg))[-1]["finish_reason"] == "length"
        (refusal,) = await decode.ask(**(await prefilled(prefill, **few) | many))
        assert "--max-compile-secs" in refusal["error"]["public"]["message"]
        assert (await settled(decode), held(prefill)) == ({"claimed": 1, "released": 1}, 0)


async def test_without_its_check_it_would_end_the_decode_engine(monkeypatch):
    monkeypatch.setattr(EngineChecks, "check_constraint", AsyncMock())
    async with guided_pair(draft_tokens=2) as (prefill, decode):
        await decode.ask(**await prefilled(prefill, **constrained(regex="(a")))
        assert not decode.engine.scheduler.ready


async def test_a_constraint_is_tried_once_and_requests_with_one_id_stay_apart():
    async with guided_pair() as (prefill, decode):
        for _ in range(2):
            sent = [await prefilled(prefill, **constrained(regex="a+")) for _ in range(3)]
            answers = await asyncio.gather(*(decode.ask(Context("same"), **leg) for leg in sent))
            assert [answer[-1]["finish_reason"] for answer in answers] == ["length"] * 3
        assert (await settled(decode), len(decode.engine.inference.probes)) == ({"claimed": 6}, 1)


async def test_a_request_that_is_cancelled_during_its_check_is_released():
    async with guided_pair() as (prefill, decode):
        decode.engine.scheduler.wedged = True
        asking = decode.ask(**await prefilled(prefill, **constrained(regex="a+")))
        await eventually(lambda: decode.engine.inference.probes)
        asking.cancel()
        decode.engine.scheduler.wedged = False
        decode.engine.scheduler.wake()
        await eventually(lambda: decode.handoffs)
        assert (await settled(decode), held(prefill)) == ({"released": 1}, 0)


async def test_prompts_that_wait_share_a_budget_and_a_refused_one_is_released():
    image = {"image_url": [{"Url": "data:image/png;base64," + "aGkh" * 25_000}]}
    async with pair("--enable-multimodal") as (prefill, decode):
        first, second, third = [await prefilled(prefill, multi_modal_data=image) for _ in range(3)]
        decode.requests.budget.for_large_work = 500_000
        decode.engine.inject(Fault("stall", seconds=0.5))
        waiting = decode.ask(**first)
        await eventually(lambda: decode.engine.requests)
        (refusal,), small = await asyncio.gather(decode.ask(**second), decode.ask())
        assert "long prompts and media take" in refusal["error"]["message"]
        assert small[-1]["finish_reason"] == (await waiting)[-1]["finish_reason"] == "length"
        await settled(decode)
        assert (await decode.ask(**third))[-1]["finish_reason"] == "length"
        assert (await settled(decode), held(prefill)) == ({"claimed": 2, "released": 1}, 0)


async def test_a_constraint_that_only_the_decode_engine_refuses_is_released():
    guided = {"guided_backend": "xgrammar"}
    async with pair(prefill_options=guided, unreported_capabilities=True) as (prefill, decode):
        (chunk,) = await decode.ask(**await prefilled(prefill, **constrained(regex="a")))
        assert "guided" in chunk["error"]["public"]["message"]
        assert (await settled(decode), held(prefill)) == ({"released": 1}, 0)


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("min_tokens", {"stop_conditions": {"min_tokens": 1}}),
        ("logprobs", {"output_options": {"logprobs": 1}}),
        ("presence_penalty", {"sampling_options": {"presence_penalty": 1}}),
    ],
)
async def test_what_speculative_decoding_refuses_is_a_400_and_is_released(name, fields):
    async with pair(draft_tokens=3) as (prefill, decode):
        (chunk,) = await decode.ask(**await prefilled(prefill, **fields))
        message = chunk["error"]["public"]["message"]
        assert (name in message, "speculative decoding" in message) == (True, True)
        assert (await settled(decode), held(prefill)) == ({"released": 1}, 0)


@pytest.mark.parametrize(("flags", "outcome"), [([], "claimed"), ([THREE_SECS], "abandoned")])
async def test_a_call_that_the_engine_sheds_is_sent_again_only_while_its_handoff_is_fresh(
    flags, outcome
):
    async with pair(*flags) as (prefill, decode):
        decode.engine.inject(Fault("status", code="CANCELLED", message="CANCELLED", times=8))
        await decode.ask(**await prefilled(prefill))
        assert await settled(decode) == {outcome: 1}
