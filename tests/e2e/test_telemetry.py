"""Load, forward-pass and Prometheus metrics, as Dynamo and outside observers receive them."""

import re
import signal
import subprocess
import time
from pathlib import Path
from statistics import median

import msgspec
import nats
import pytest

from tests.support.kv import event_options, new_prefix
from tests.support.planner import estimates_and_truth, forward_passes, start_planner
from tests.support.ports import free_port
from tests.support.services import program, start_nats
from tests.support.stack import http
from tests.support.traffic import steady_load
from tests.support.waiting import eventually, wait_until

pytestmark = pytest.mark.usefixtures("no_answer_checks")

USAGE = "dynamo_component_gpu_cache_usage_percent"


@pytest.fixture
async def event_plane(stack):
    """What is published on NATS, by topic."""
    stack.variables |= start_nats(stack)
    client, heard = await nats.connect(stack.variables["NATS_SERVER"]), {}

    async def keep(message):
        envelope = msgspec.msgpack.decode(message.data)
        payload = msgspec.msgpack.decode(bytes(envelope["payload"]))
        heard.setdefault(envelope["topic"], []).append(payload)

    await client.subscribe("namespace.>", cb=keep)
    await client.flush()
    yield heard
    await client.close()


def with_engine_metrics(**sidecar):
    port = free_port()
    url = f"http://127.0.0.1:{port}/prometheus/metrics"
    return {"metrics_port": port, "sidecar": {"engine_metrics_url": url, **sidecar}}


@pytest.mark.parametrize(
    ("switch", "columns"),
    [
        pytest.param("disable_kv_events", set(), marks=pytest.mark.exhaustive),
        ("", {"events"}),
        pytest.param("publish_kv_events", {"events"}, marks=pytest.mark.exhaustive),
        ("publish_metrics", {"events", "engine metrics", "passes"}),
        ("fpm_trace", {"events", "passes", "trace files"}),
        pytest.param(
            "DYN_FORWARDPASS_METRIC_PORT", {"events", "passes"}, marks=pytest.mark.exhaustive
        ),
    ],
)
async def test_each_switch_turns_on_its_own_columns(stack, event_plane, switch, columns):
    flags = {switch: True} if switch.islower() else {}
    variables = {switch: "20380"} if switch.isupper() else {}
    variables["DYN_FPM_OUTPUT_PATH"] = str(stack.folder / "trace")
    options = {**with_engine_metrics(**flags), **event_options(1)}
    worker = stack.worker(variables=variables, step_ms=10, **options)
    # This takes longer than any reporter's period.
    stack.frontend().wait_ready().complete(new_prefix(), max_tokens=150)

    def seen():
        signs = {
            "events": "kv-events" in event_plane,
            "engine metrics": worker.metric("trtllm_generation_tokens_total"),
            "passes": "forward-pass-metrics" in event_plane,
            "trace files": list(stack.folder.glob("trace*")),
        }
        return {column for column, sign in signs.items() if sign}

    await eventually(lambda: seen() >= columns, "the switch's own columns")
    # NATS keeps order, so a fresh message of our own proves that all before it has been read.
    watcher = await nats.connect(stack.variables["NATS_SERVER"])
    await watcher.publish(
        "namespace.end", msgspec.msgpack.encode({"topic": "end", "payload": b"\0"})
    )
    await watcher.close()
    await eventually(lambda: "end" in event_plane)
    assert seen() == columns
    assert ("they are estimates" in worker.sidecar.log) == ("passes" in columns)


def test_the_frontends_busy_threshold_follows_the_load_of_every_rank(stack):
    worker = stack.worker(load_metrics=True, kv_blocks=100, step_ms=50, dp_size=2)
    frontend = stack.frontend(active_decode_blocks_threshold=0.5).wait_ready()

    def status():
        return frontend.post(prompt=[10], max_tokens=1).status_code

    # The fake engine reserves a request's blocks at once, on its emptiest rank.
    with frontend.raw_chat(max_tokens=2500), frontend.raw_chat(max_tokens=2500):
        wait_until(lambda: status() == 529, "the frontend to find the worker busy")
        assert worker.metric(USAGE) > 1.5
        assert worker.metric("dynamo_component_total_blocks", dp_rank="0") == 100
    wait_until(lambda: status() == 200, "the frontend to send again")


def test_decode_estimates_are_within_a_tenth_of_the_engines_figures(stack):
    planner = start_planner(stack)
    variables = {"DYN_FORWARDPASS_METRIC_PORT": "1"}
    worker = stack.worker(variables=variables, step_ms=20, iteration_stats=True)
    with steady_load(stack.frontend().wait_ready(), tokens=100, clients=8) as done:
        wait_until(lambda: done and forward_passes(planner), "a steady state")
        # Estimates come from arrival times. A busy machine may spoil a window, but not all.
        for _ in range(4):
            since, goal = time.time(), len(done) + 16
            wait_until(lambda goal=goal: len(done) >= goal, "two more rounds")
            figures = estimates_and_truth(planner, worker.engine, since, time.time(), median)
            pairs = [figures[n] for n in ("wall_time", "decode_requests", "decode_kv_tokens")]
            if all(0 < estimate == pytest.approx(truth, rel=0.1) for estimate, truth in pairs):
                return
    pytest.fail(f"estimates and truth: {figures}")


def test_with_speculation_a_step_is_timed_whole_and_its_gain_is_reported_apart(stack):
    planner = start_planner(stack)
    config = '{"speculative_config": {"max_draft_len": 3}}'
    options = with_engine_metrics(publish_metrics=True, override_engine_args=config)
    worker = stack.worker(step_ms=20, draft_tokens=3, iteration_stats=True, **options)
    labels = {"dynamo_namespace": "dynamo", "dynamo_component": "backend", "model": stack.model}
    with steady_load(stack.frontend().wait_ready(), tokens=100, clients=4) as done:
        wait_until(lambda: done and forward_passes(planner), "a steady state")
        for _ in range(4):
            since, goal = time.time(), len(done) + 8
            wait_until(lambda goal=goal: len(done) >= goal, "two more rounds")
            figures = estimates_and_truth(planner, worker.engine, since, time.time(), median)
            estimate, truth = figures["wall_time"]
            gain = worker.metric("trtllm_spec_decode_acceptance_length", **labels)
            if estimate == pytest.approx(truth, rel=0.1) and 1.5 < gain <= 4:
                return
    pytest.fail(f"estimates and truth: {figures}, with a gain of {gain}")


async def test_the_routers_hear_of_the_first_token_from_the_worker(stack, event_plane):
    worker = stack.worker(**event_options())
    frontend = stack.frontend(router_mode="kv").wait_ready()
    worker.engine.inject("stall", after_tokens=1)
    request_id = "7f1c0f0e-5f0a-4a53-9d3e-0123456789ab"
    with frontend.raw_chat({"x-dynamo-request-id": request_id}):
        await eventually(lambda: request_id in str(event_plane), "a notice")
    (notice,) = (m for topic in event_plane.values() for m in topic if request_id in str(m))
    assert "MarkPrefillCompleted" in str(notice)


def test_requests_tokens_and_times_are_counted(stack):
    worker = stack.worker(
        step_ms=5, **event_options(1), **with_engine_metrics(publish_metrics=True)
    )
    frontend, prefix = stack.frontend().wait_ready(), [*new_prefix(), 11]
    for _ in range(2):
        frontend.complete(prefix, max_tokens=10)
    # A request is counted when its call ends, which the client does not wait for.
    wait_until(lambda: worker.metric("sidecar_requests_total", outcome="completed") == 3)
    names = ("prompt", "cached", "output")
    assert [worker.metric(f"sidecar_{name}_tokens_total") for name in names] == [259, 128, 21]
    for name, count in (("time_to_first_token", 3), ("inter_token", 2)):
        assert worker.metric(f"sidecar_{name}_seconds_count") == count
        assert worker.metric(f"sidecar_{name}_seconds_sum") > 0

    frontend.post(prompt=[10], guided_regex="a")
    for fault in ({"kind": "cut"}, {"kind": "malformed"}):
        worker.engine.inject(**fault)
        frontend.post(prompt=[10])
    with frontend.raw_chat(max_tokens=4000):
        gauges = ("open_requests", "pool_open_calls", "pool_busiest_connection_calls")
        wait_until(lambda: all(worker.metric(f"sidecar_{g}") == 1 for g in gauges), "the gauges")
    wait_until(lambda: worker.metric("sidecar_requests_total", outcome="cancelled"), "the count")
    for outcome, count in {"completed": 3, "refused": 1, "interrupted": 1, "failed": 1}.items():
        assert worker.metric("sidecar_requests_total", outcome=outcome) == count
    assert worker.metric("sidecar_event_loop_lag_seconds_count") > 0
    assert worker.metric("sidecar_state", state="serving") == worker.metric("sidecar_state") == 1

    wait_until(lambda: worker.metric("trtllm_prompt_cached_tokens_total") == 128, "the engine's")
    assert worker.metric("process_open_fds") is None
    worker.engine.signal(signal.SIGSTOP)
    assert worker.metric("trtllm_request_success_total", finished_reason="length") >= 3


def test_the_manual_lists_every_metric_and_prometheus_accepts_them(stack):
    worker = stack.worker(load_metrics=True, **event_options())
    worker.wait_for_state("serving")
    wait_until(lambda: worker.metric("sidecar_load_age_seconds") is not None, "a load sample")
    lines = http.get(f"{worker.system_url}/metrics").text.splitlines(keepends=True)
    ours = "".join(line for line in lines if re.match(r"(# \w+ )?sidecar_", line))
    manual = (Path(__file__).parents[2] / "docs/reference/metrics.md").read_text()
    assert set(re.findall(r"# TYPE (\w+)", ours)) == set(re.findall(r"`(sidecar_\w+)", manual))
    subprocess.run(
        [program("promtool", "prometheus"), "check", "metrics"], input=ours, text=True, check=True
    )
