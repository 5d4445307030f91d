"""Settings that reach the frontend through the model card."""

from pathlib import Path

from tests.support.byte_model import ByteModel
from tests.support.kv import event_options, new_prefix, wait_subscribed
from tests.support.stack import VERIFIED, http
from tests.support.waiting import wait_until


def test_aliases_are_listed_and_served_and_must_agree(stack):
    stack.variables |= VERIFIED
    first = stack.worker(sidecar={"model_aliases": "small, org/latest"})
    frontend = stack.frontend(model="org/latest").wait_ready()
    listed = {model.id for model in frontend.client.models.list()}
    assert listed == {stack.model, "small", "org/latest"}
    alike = stack.worker(sidecar={"model_aliases": "org/latest,small"})
    other = stack.worker(sidecar={"model_aliases": "small"})
    frontend.wait_for_workers([first.engine, alike.engine])
    other.wait_for_reason("aliases is small here and org/latest,small there")


def test_one_tier_is_routed_by_cache_and_the_other_in_turn(stack):
    by_cache = {"router_mode": "kv", "active_prefill_tokens_threshold": 100_000}
    prefills = [stack.worker("prefill", sidecar=by_cache, **event_options(1)) for _ in range(2)]
    decodes = [stack.worker("decode") for _ in range(2)]
    engines = [worker.engine for worker in prefills + decodes]
    frontend = stack.frontend(router_mode="round-robin").wait_for_workers(engines)
    for worker in prefills:
        wait_subscribed(worker.engine)
    other = stack.worker("prefill", sidecar={"router_mode": "kv"}, **event_options(1))
    prompt = [*new_prefix(), 11]

    def calls_of_six_requests():
        before = [engine.state["calls"] for engine in engines]
        for _ in range(6):
            frontend.complete(prompt, max_tokens=2)
        return [e.state["calls"] - count for e, count in zip(engines, before, strict=True)]

    def one_prefill_has_them_all():
        nonlocal prompt
        prompt = [*new_prefix(), 11]
        return calls_of_six_requests() in ([6, 0, 3, 3], [0, 6, 3, 3])

    wait_until(one_prefill_has_them_all)
    other.wait_for_reason("active_prefill_tokens_threshold is unset here and 100000 there")


def test_a_tier_has_its_own_busy_threshold_and_session_affinity(stack):
    own = {
        "router_mode": "round-robin",
        "router_session_affinity_ttl_secs": 60,
        "active_decode_blocks_threshold": 0.5,
    }
    workers = [stack.worker(sidecar=own, load_metrics=True, kv_blocks=100) for _ in range(2)]
    engines = [worker.engine for worker in workers]
    frontend = stack.frontend().wait_for_workers(engines)
    for engine in engines:
        engine.post("reset")
    for _ in range(4):
        frontend.post(headers={"x-dynamo-session-id": "one"}, prompt=[10], max_tokens=1)
    assert sorted(len(engine.calls) for engine in engines) == [0, 4]
    for engine in engines:
        engine.inject("stall", after_tokens=1)
    with frontend.raw_chat(max_tokens=2500), frontend.raw_chat(max_tokens=2500):
        wait_until(lambda: sum(engine.state["running"] for engine in engines) == 2)
        wait_until(lambda: frontend.post(prompt=[10], max_tokens=1).status_code == 529)


def test_a_warm_prompt_skips_the_prefill_even_after_the_frontend_restarts(stack):
    prefill, decode = (stack.worker(role, **event_options(1)) for role in ("prefill", "decode"))
    options = {"router_mode": "kv", "router_conditional_disagg": True}
    frontend = stack.frontend(**options).wait_ready()
    wait_subscribed(decode.engine)
    prompt = [*new_prefix(), 11]
    cold = frontend.complete(prompt, max_tokens=4)
    assert "session" in decode.engine.last_request["kv"]
    wait_until(lambda: decode.metric("sidecar_kv_stored_blocks_total"), "decode's events")
    frontend.kill()
    # The engine stores nothing anew, so only decode's own index can tell this frontend.
    frontend = stack.frontend(**options).wait_ready()

    def warm_answer():
        calls = prefill.engine.state["calls"]
        reply = frontend.complete(prompt, max_tokens=4)
        return prefill.engine.state["calls"] == calls and reply

    warm = wait_until(warm_answer, "a request that skips the prefill")
    assert warm.choices[0].text == cold.choices[0].text
    assert warm.usage.prompt_tokens_details.cached_tokens == 128
    assert "kv" not in decode.engine.last_request


def test_a_tokenizer_from_elsewhere_is_the_one_that_the_frontend_uses(stack):
    spelling = ByteModel(stack.folder / "bytes")
    Path(spelling.path, "config.json").unlink()
    stack.variables["HF_HOME"] = str(stack.folder / "hub")
    workers = [stack.worker(sidecar={"tokenizer": spelling.path}) for _ in range(2)]
    frontend = stack.frontend().wait_for_workers([worker.engine for worker in workers])
    assert frontend.complete("w20 w21", max_tokens=1).usage.prompt_tokens == len("w20 w21")
    lacking = stack.sidecar(workers[0].engine, tokenizer=stack.folder)
    assert lacking.exit_code() == 1
    assert "correct --tokenizer" in lacking.log


def test_a_command_line_of_the_in_process_worker(stack):
    engine = stack.engine()
    spelled = {"endpoint": "dyn://shop.tensorrt_llm.ask", "disaggregation_mode": "pd"}
    variables = {"DYN_TRTLLM_SERVED_MODEL_NAME": "toy"}
    stack.sidecar(engine, variables=variables, max_seq_len=1000, **spelled)
    frontend = stack.frontend(model="toy").wait_ready()
    endpoints = http.get(f"{frontend.url}/health?instances=true").json()["endpoints"]
    assert set(endpoints) == {"dyn://shop.tensorrt_llm.ask", "dyn://trtllm-sidecar.fleet.status"}
    assert "context length is 1000 tokens" in frontend.post(prompt=[10] * 1000).text
    hidden = stack.worker(sidecar={"endpoint_types": "none", "namespace": "behind"})
    hidden.wait_for_state("serving")
    types = {card["namespace"]: card["card_json"]["model_type"] for card in stack.cards()}
    assert types == {"shop": "Chat | Completions", "behind": ""}
