"""Dynamo's real planner and a real Prometheus, against the rendered pods."""

import re
import subprocess
import sys
from contextlib import ExitStack

import pytest

from tests.support.dynamo_operator import Operator
from tests.support.host import ROOT
from tests.support.manifests import render, write_overlay
from tests.support.pods import AI_DYNAMO
from tests.support.prometheus import Prometheus, config_for
from tests.support.stack import http
from tests.support.traffic import steady_load

pytestmark = pytest.mark.timeout(400)

CAPACITY = 16384
ASK_PROMETHEUS = """import sys, tests.support.run_planner
from dynamo.planner.monitoring.traffic_metrics import PrometheusAPIClient
client = PrometheusAPIClient(*sys.argv[1:3])
print(client.get_avg_output_sequence_tokens("20s", sys.argv[3]))"""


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

    # Outside a pod, the planner looks only there.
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
