"""Dynamo's real planner and a real Prometheus, against the rendered pods."""

import itertools
import random
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import pytest

from tests.support.cluster import ControlPlane
from tests.support.dynamo_operator import Operator
from tests.support.host import ROOT
from tests.support.manifests import render, settling_patch, write_overlay
from tests.support.pods import AI_DYNAMO
from tests.support.ports import free_port
from tests.support.prometheus import Prometheus, config_for
from tests.support.run_planner import FORERUNNER
from tests.support.stack import Stack, http
from tests.support.traffic import assert_whole_answer, steady_load

pytestmark = [pytest.mark.exhaustive, pytest.mark.timeout(600)]

CAPACITY = 16384
# One of these is logged for each look at the load.
LOOK = r"Easy agg:|Agg scaling decisions|no scaling needed|disagg scaling|Easy agg \d|insufficient"
ASK_PROMETHEUS = """import sys, tests.support.run_planner
tests.support.run_planner.stand_in_for_missing_packages()
from dynamo.planner.monitoring.traffic_metrics import PrometheusAPIClient
client = PrometheusAPIClient(*sys.argv[1:3])
print(client.get_avg_output_sequence_tokens("20s", sys.argv[3]))"""


@pytest.fixture
def control_plane(tmp_path_factory):
    """One for each test, since outside a pod the planner looks only in the namespace `default`."""
    with Stack(tmp_path_factory.mktemp("cluster")) as stack:
        plane = ControlPlane(stack)
        with closing(plane.api):
            yield plane


def test_the_planner_holds_while_there_is_room_and_scales_up_when_there_is_none(
    open_namespace, tmp_path
):
    def hold_tokens(prompts):
        """Streams of 2,700 tokens, which grow by 100 a second to 4,000."""
        for token in prompts:
            body = {"model": model, "prompt": [token] * 2700, "max_tokens": 1300, "stream": True}
            streams.enter_context(http.stream("POST", f"{service.url}/v1/completions", json=body))

    def uses():
        seen = re.findall(r"max_kv=(\d+), util=([\d.]+)", planner.processes["main"].log)
        assert {int(capacity) for capacity, _ in seen} <= {CAPACITY}
        return [float(use) for _, use in seen]

    namespace = open_namespace(name="default", DYN_LOG="info")
    service = namespace.service
    model = service.model
    files = {"engine.yaml": f"kv_cache_config: {{max_tokens: {CAPACITY}}}"}
    overlay = write_overlay(
        tmp_path / "overlay",
        "bases/operator",
        ["planner", "monitoring"],
        {"MODEL": model},
        files,
        replicas=[{"name": "trtllm-frontend", "count": 1}],
        patches=[settling_patch(0)],
    )
    namespace.apply(overlay)
    operator = Operator(namespace).run()
    namespace.wait_for_rollout()
    (planner,) = namespace.pods("planner")
    prometheus = Prometheus(namespace.machine.stack, config_for(render(overlay), namespace.pods()))

    with steady_load(service, tokens=20, clients=2) as done:
        namespace.wait_until(uses, "the planner's first decision")
        count = "sum(increase(dynamo_frontend_output_sequence_tokens_count[20s])) > 5"
        namespace.wait_until(lambda: done and prometheus.query(count), "two scrapes")
        name = operator.graph["status"]["components"]["worker"]["servedModelName"]
        command = [sys.executable, "-c", ASK_PROMETHEUS, prometheus.url, operator.dynamo_namespace]
        variables = {"PYTHONPATH": f"{AI_DYNAMO}:{ROOT}"}
        assert float(subprocess.check_output([*command, name], env=variables)) == pytest.approx(20)

    with ExitStack() as streams:
        # Over half of the cache, so that a capacity counted in the wrong blocks would look full.
        hold_tokens(range(10, 14))
        namespace.wait_until(lambda: sum(use > 0.6 for use in uses()) >= 3, "three decisions")
        assert (operator.component("worker")["replicas"], max(uses()) < 1) == (1, True)
        hold_tokens(range(14, 18))
        namespace.wait_until(lambda: operator.component("worker")["replicas"] == 2, "a scale-up")
        namespace.wait_until(lambda: len(namespace.pods("worker")) == 2, "a second pod")


@contextmanager
def clients(service, count, tokens):
    """Each asks without pause, with a prompt of about 1,000 tokens that no cache has."""

    def ask(rng):
        while not stop.is_set():
            prompt = rng.choices(range(10, 1000), k=rng.randint(800, 1000))
            # Answers of one length end together, and the planner takes that moment for no load.
            assert_whole_answer(service, round(tokens * rng.uniform(0.5, 1.5)), prompt)

    stop = threading.Event()
    with ThreadPoolExecutor(count) as pool:
        runs = [pool.submit(ask, random.Random(next(_seeds))) for _ in range(count)]
        try:
            yield
        finally:
            stop.set()
        for run in runs:
            run.result()


_seeds = itertools.count()
# The engine's KV cache is the limit for long answers, and its prefill for short ones.
CASES = {
    "latency": ("latency", "worker", 300, 8),
    "sla": ("sla", "worker", 5, 12),
    # The planner removes a worker if ever no prompt waits, so many more must be open than can run.
    "latency, prefill": ("latency", "prefill", 5, 36),
    "sla, prefill": ("sla", "prefill", 5, 36),
    "latency, decode": ("latency", "decode", 1000, 7),
}


@pytest.mark.parametrize(("target", "scaled", "tokens", "many"), CASES.values(), ids=CASES)
def test_it_settles_and_follows_a_step_up_and_a_step_down(
    open_namespace, tmp_path, target, scaled, tokens, many
):
    def counts():
        parts = operator.graph["spec"]["components"]
        return {part["name"]: part["replicas"] for part in parts[1:-1]}

    def looks():
        """It looks once a second, and may log a line for each worker."""
        log = planner.processes["main"].log
        return len(set(re.findall(rf"T(\d\d:\d\d:\d\d).*(?:{LOOK})", log)))

    def stays():
        """Whether the counts hold while the planner looks 20 times, with all pods there."""
        namespace.wait_for_rollout()
        before, until = counts(), looks() + 20
        namespace.wait_until(lambda: looks() >= until or counts() != before, "its decisions")
        return counts() == before

    if target == "sla" and not FORERUNNER.is_dir():
        pytest.skip("aiconfigurator-core is not installed; `make test-all` does that")
    namespace = open_namespace(name="default", DYN_LOG="info", STAND_IN_PREFILL_MS="0.2")
    service = namespace.service
    port = free_port()
    overlay = write_overlay(
        tmp_path / "overlay",
        "bases/operator",
        ["planner", "monitoring", *([] if scaled == "worker" else ["disaggregated"])],
        {"MODEL": service.model},
        {"engine.yaml": f"{{max_num_tokens: 2048, kv_cache_config: {{max_tokens: {CAPACITY}}}}}"},
        planner=[
            f"OPTIMIZATION_TARGET={target}",
            "MAX_GPUS=4",
            # One decode step that a busy machine holds up would add a decode worker.
            *(["ITL_MS=5000"] if scaled == "prefill" else []),
            f"PROMETHEUS_ENDPOINT=http://127.0.0.1:{port}",
        ],
        replicas=[{"name": "trtllm-frontend", "count": 1}],
        patches=[settling_patch(0)],
    )
    namespace.apply(overlay)
    operator = Operator(namespace).run()
    namespace.wait_for_rollout()
    (planner,) = namespace.pods("planner")
    Prometheus(namespace.machine.stack, config_for(render(overlay), namespace.pods()), port)
    fewest = counts()

    with clients(service, 1, min(tokens, 300)):
        assert (stays(), counts()) == (True, fewest)
        with clients(service, many - 1, tokens):
            namespace.wait_until(lambda: counts()[scaled] > 1, "a step up")
            assert any(stays() for _ in range(4))
            assert counts()[scaled] > 1
        namespace.wait_until(lambda: counts() == fewest, "a step down")
        assert stays()
