"""What a prefill may do to a constraint, and a decode request that waits for its check."""

import asyncio

import pytest

from sidecar.dynamo_io.errors import Overloaded
from tests.support.waiting import eventually

THINKING = {"sidecar": {"dyn_reasoning_parser": "qwen3"}, "guided_backend": "xgrammar"}
SCHEMA = {"type": "string", "pattern": "a"}
CONSTRAINED = {"sampling_options": {"guided_decoding": {"json": SCHEMA}}, "require_reasoning": True}


@pytest.fixture(autouse=True)
def _without_xgrammar(monkeypatch):
    """It would compile on a thread, in real time."""
    monkeypatch.setattr("sidecar.fake_engine.validation.has_xgrammar", lambda: False)


def last_constraint(worker):
    guided = worker.engine.requests[-1].request.guided
    return guided.structural_tag or guided.json_schema


@pytest.mark.parametrize("newcomer", ["prefill", "decode"])
async def test_a_decode_worker_that_drains_takes_neither_thinking_nor_repairs_away(sim, newcomer):
    prefill, _ = await sim.start("prefill", "decode", **THINKING)
    slow = THINKING | {"sidecar": THINKING["sidecar"] | {"drain_grace_secs": 60}}
    leaving = await sim.worker("decode", **slow)
    assert (await sim.ask(**CONSTRAINED)).is_whole
    usual = last_constraint(prefill)
    assert ("</think>" in usual, '"a"' in usual) == (True, False)

    leaving.terminate()
    await eventually(lambda: not leaving.card)
    joined = await sim.worker(newcomer, **THINKING)
    await asyncio.sleep(2)
    asked = joined if newcomer == "prefill" else prefill
    await sim.prefill({"token_ids": [10, 11], **CONSTRAINED}, asked)
    assert (leaving.has_instance, last_constraint(asked)) == (True, usual)


async def waiting_for_its_check(sim):
    """The two workers, and the decode leg's request."""
    prefill, decode = await sim.start("prefill", "decode", guided_backend="xgrammar")
    request = {"token_ids": [10, 11], "stop_conditions": {"max_tokens": 4}, **CONSTRAINED}
    leg = await sim.prefill(request)
    decode.engine.scheduler.wedged = True
    return prefill, decode, leg


async def listed(worker):
    return (await worker.http("/requests"))[1]["open"]


async def test_it_is_shown_as_waiting_for_the_engine(sim):
    _, decode, leg = await waiting_for_its_check(sim)
    answer = sim.ask(**leg)
    await asyncio.sleep(1)
    (shown,) = await listed(decode)
    assert (shown["state"], shown["waits_for"], shown["prompt_tokens"]) == (
        "preparing",
        "engine",
        2,
    )
    decode.engine.mend()
    assert (await answer).is_whole


async def test_it_ends_as_soon_as_its_client_leaves_and_its_handoff_is_released(sim):
    prefill, decode, leg = await waiting_for_its_check(sim)
    answer = sim.ask(**leg)
    await asyncio.sleep(1)
    answer.cancel()
    await asyncio.sleep(0.15)
    assert (await listed(decode), decode.metric("sidecar_requests_total", outcome="cancelled")) == (
        [],
        1,
    )
    decode.engine.mend()
    await eventually(lambda: decode.metric("sidecar_handoffs_total", outcome="released"))
    assert prefill.engine.held_sessions == 0


@pytest.mark.parametrize(("busy_secs", "is_served"), [(29, True), (31, False)])
async def test_it_never_claims_a_handoff_that_may_have_expired(sim, busy_secs, is_served):
    _, decode, leg = await waiting_for_its_check(sim)
    answer = sim.ask(**leg)
    await asyncio.sleep(busy_secs)
    decode.engine.mend()
    await asyncio.sleep(1)
    assert (answer.result().is_whole, len(decode.engine.requests)) == (is_served, is_served)
    assert is_served or isinstance(answer.result().error, Overloaded)


async def test_the_prefills_timeout_counts_and_not_the_decodes(sim):
    short = {
        "override_engine_args": '{"cache_transceiver_config": {"kv_transfer_timeout_ms": 3000}}'
    }
    await sim.worker("prefill", sidecar=short, guided_backend="xgrammar")
    decode = await sim.worker("decode", guided_backend="xgrammar")
    leg = await sim.prefill({"token_ids": [10, 11], **CONSTRAINED})
    decode.engine.scheduler.wedged = True
    answer = sim.ask(**leg)
    await asyncio.sleep(1.4)
    assert not answer.done()
    await asyncio.sleep(0.2)
    assert isinstance(answer.result().error, Overloaded)


async def test_a_check_counts_in_no_metric_of_clients(sim):
    _, decode = await sim.start("prefill", "decode", guided_backend="xgrammar")
    assert (await sim.ask(tokens=4, **CONSTRAINED)).is_whole
    await asyncio.sleep(1)
    assert decode.metric("sidecar_output_tokens_total") == 4


ALL_TOOLS = {"dyn_tool_call_parser": "hermes", "dyn_structural_tag": '{"scope": "always"}'}
CALL = {"type": "tag", "begin": "<call>", "content": {"type": "any_text"}, "end": "</call>"}
CALLS = {"type": "triggered_tags", "triggers": ["<call>"], "tags": [CALL]}
TAG = {"structural_tag": {"type": "structural_tag", "format": CALLS}}


@pytest.mark.parametrize("roles", [["agg"], ["prefill", "decode"]], ids=str)
@pytest.mark.parametrize("compiles", [True, False])
async def test_an_optional_constraint_costs_a_second_call_only_if_it_fails(sim, roles, compiles):
    first, *_ = await sim.start(*roles, sidecar=ALL_TOOLS, guided_backend="xgrammar")
    calls = len(first.engine.requests)
    if not compiles:
        text = "Guided decoding error: Invalid structural tag error"
        first.engine.inject("status", message=text)
    assert (await sim.ask(sampling_options={"guided_decoding": TAG})).is_whole
    assert len(first.engine.requests) - calls == 2 - compiles
    assert bool(last_constraint(first)) == compiles
