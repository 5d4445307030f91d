import json
import re
import shutil
import subprocess
from contextlib import suppress

import pytest
import yaml

from tests.support.host import ROOT
from tests.support.manifests import pods_of, render, write_overlay
from tests.support.pods import Machine, Pod
from tests.support.prometheus import Prometheus, config_for
from tests.support.services import program
from tests.support.stack import Client, Stack, http
from tests.support.traffic import steady_load
from tests.support.waiting import wait_until

RULES = yaml.safe_load((ROOT / "deploy/monitoring/rules.yaml").read_text())
ALERTS = {rule["alert"]: rule for rule in RULES["groups"][0]["rules"]}
PANELS = json.loads((ROOT / "deploy/monitoring/dashboard.json").read_text())["panels"]
QUERIES = [target["expr"] for panel in PANELS for target in panel["targets"]]
# For each alert: a metric, its labels, and its values by the minute when it fires and when not.
CASES = {
    "TrtllmEngineDown": ("sidecar_state", {"state": "withdrawn"}, "1x30", "0x29 1"),
    "TrtllmEngineNotStarting": ("sidecar_state", {"state": "waiting"}, "1x30", "0x20 1x9"),
    "TrtllmWorkerEjected": ("sidecar_ejections_total", {}, "0x27 1x2", "4x30"),
    "TrtllmRequestBlocked": ("sidecar_blocked_requests", {}, "0x28 1x1", "1x20 0x9"),
    "TrtllmWrongAnswers": ("sidecar_wrong_answers", {}, "0x27 1x2", "1x20 0x9"),
    "TrtllmSidecarDown": ("up", {}, "0x30", "1x30"),
    "TrtllmHandoffsAbandoned": (
        "sidecar_handoffs_total",
        {"outcome": "abandoned"},
        "0x27 1x2",
        "4x30",
    ),
    "TrtllmKvEventGaps": ("sidecar_kv_clears_total", {"reason": "gap"}, "0x27 1x2", "4x30"),
    "TrtllmKvSourceDown": ("sidecar_kv_source_connected", {}, "0x30", "1x28 0x1"),
    "TrtllmLoadStale": ("sidecar_load_age_seconds", {}, "0+60x30", "0.2x30"),
    "TrtllmEventLoopLag": ("sidecar_event_loop_lag_seconds_sum", {}, "0+12x30", "0+0.3x30"),
    "TrtllmCardConflict": ("sidecar_card_conflict", {}, "1x30", "0x28 1x1"),
    "TrtllmFrontendDown": ("up", {"job": "trtllm-frontend"}, "0x30", "1x30"),
}
# Alerts that compare series: those of a faulty and of a healthy model, and the alert's labels.
REQUESTS = (
    'dynamo_frontend_requests_total{job="trtllm-frontend",'
    'namespace="%s",status="%s",error_type="%s"}'
)
FIRST_TOKEN = (
    'dynamo_frontend_time_to_first_token_seconds_bucket{job="trtllm-frontend",model="%s",le="%s"}'
)
SIDECAR = 'sidecar_%s{job="trtllm-sidecar",model="%s",%s}'


def worker_series(model, pod, open_requests, requests, serving="1x400", role="agg"):
    labels = f'instance="{pod}",role="{role}"'
    return {
        SIDECAR % ("open_requests", model, labels): f"{open_requests}x400",
        SIDECAR % ("requests_total", model, labels): f"0+{requests}x400",
        SIDECAR % ("state", model, f'{labels},state="serving"'): serving,
    }


def first_tokens(model, pod, slow, quick):
    """So many requests a minute wait from 1 to 5 s, and so many less than 0.1 s."""
    name, labels = "time_to_first_token_seconds", f'instance="{pod}",role="agg"'
    counts = {0.1: quick, 1: quick, 5: slow + quick, "+Inf": slow + quick}
    return {
        SIDECAR % (f"{name}_bucket", model, f'{labels},le="{bound}"'): f"0+{count}x400"
        for bound, count in counts.items()
    } | {SIDECAR % (f"{name}_count", model, labels): f"0+{slow + quick}x400"}


COMPARISONS = {
    "TrtllmWorkerSlow": (
        {
            **first_tokens("faulty", "slow", 20, 2),
            **first_tokens("faulty", "quick", 0, 20),
            **first_tokens("faulty", "a few stalls", 6, 14),
            **first_tokens("faulty", "few requests", 2, 0),
            **first_tokens("large", "one", 20, 0),
            **first_tokens("large", "two", 20, 0),
        },
        {"job": "trtllm-sidecar", "instance": "slow", "role": "agg"},
    ),
    "TrtllmErrorRate": (
        {
            REQUESTS % ("faulty", "success", ""): "0+90x400",
            REQUESTS % ("faulty", "error", "unavailable"): "0+10x400",
            REQUESTS % ("healthy", "success", ""): "0+90x400",
            REQUESTS % ("healthy", "error", "internal"): "0+1x400",
            REQUESTS.replace("{", '{model="unknown_model",')
            % ("healthy", "error", "not_found"): "0+1x400",
            REQUESTS % ("healthy", "error", "validation"): "0+50x400",
            REQUESTS % ("healthy", "error", "cancelled"): "0+50x400",
        },
        {"namespace": "faulty"},
    ),
    "TrtllmSlowFirstToken": (
        {
            FIRST_TOKEN % (model, bound): f"0+{quick if bound == 1 else 100}x400"
            for model, quick in (("faulty", 80), ("healthy", 98))
            for bound in (1, 30, "+Inf")
        },
        {},
    ),
    "TrtllmKvHitRateDropped": (
        {
            **{SIDECAR % ("prompt_tokens_total", m, ""): "0+100x400" for m in ("faulty", "a", "b")},
            SIDECAR % ("cached_tokens_total", "faulty", ""): "0+70x360 25210+10x39",
            SIDECAR % ("cached_tokens_total", "a", ""): "0+70x360 25250+50x39",
            # It has never had much to lose.
            SIDECAR % ("cached_tokens_total", "b", ""): "0+10x360 3600x39",
        },
        {},
    ),
    "TrtllmWorkerIdle": (
        {
            **worker_series("faulty", "idle", 0, 0),
            **worker_series("faulty", "busy", 8, 50),
            **worker_series("faulty", "quick", 0, 5),
            **worker_series("faulty", "new", 0, 0, serving="0x396 1x3"),
            **worker_series("faulty", "alone", 0, 0, role="prefill"),
            **worker_series("quiet", "one", 0, 0),
            **worker_series("quiet", "two", 1, 2),
        },
        {"job": "trtllm-sidecar", "instance": "idle", "role": "agg"},
    ),
}


def promtool(folder, *arguments, **files):
    for name, content in files.items():
        (folder / name).write_text(yaml.safe_dump(content))
    command = [program("promtool", "Debian's prometheus"), *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def case_of(alert):
    """The series, the labels with which the alert fires, and when."""
    if alert in COMPARISONS:
        series, labels = COMPARISONS[alert]
        return series, labels if "namespace" in labels else {"model": "faulty", **labels}, "400m"
    metric, labels, faulty, healthy = CASES[alert]
    labels = {"job": "trtllm-sidecar", **labels}
    selector = "".join(f'{name}="{value}",' for name, value in labels.items())
    pods = {"faulty": faulty, "healthy": healthy}
    series = {f'{metric}{{{selector}pod="{pod}"}}': values for pod, values in pods.items()}
    return series, {**labels, "pod": "faulty"}, "30m"


@pytest.mark.parametrize("alert", ALERTS)
def test_an_alert_fires_on_its_fault_alone(tmp_path, alert):
    series, labels, time = case_of(alert)
    rule = ALERTS[alert]
    firing = {"exp_labels": labels | rule["labels"], "exp_annotations": rule["annotations"]}
    test = {
        "interval": "1m",
        "input_series": [{"series": name, "values": values} for name, values in series.items()],
        "alert_rule_test": [{"eval_time": time, "alertname": alert, "exp_alerts": [firing]}],
    }
    cases = {"rule_files": ["rules"], "tests": [test]}
    promtool(tmp_path, "test", "rules", "cases", rules=RULES, cases=cases)


@pytest.mark.parametrize("alert", ALERTS)
def test_an_alert_links_to_its_remedy(alert):
    page, anchor = ALERTS[alert]["annotations"]["runbook_url"].split("#")
    assert anchor == alert.lower()
    assert f"\n## {alert}\n" in (ROOT / page).read_text()


def test_the_prometheus_rule_has_the_same_rules():
    resource = yaml.safe_load((ROOT / "deploy/monitoring/alerts.yaml").read_text())
    assert resource["spec"] == RULES, "run `make alerts`"


def test_every_panel_says_what_it_shows():
    assert [panel["title"] for panel in PANELS if len(panel.get("description", "")) < 40] == []


@pytest.mark.exhaustive
def test_plain_prometheus_loads_the_rules_and_alerts_on_an_ejected_worker(tmp_path):
    with Stack(tmp_path) as stack:
        sick, good = workers = [stack.worker(), stack.worker()]
        frontend = stack.frontend().wait_for_workers([sick.engine, good.engine])
        config = yaml.safe_load((ROOT / "deploy/monitoring/prometheus.yml").read_text())
        config["global"] = dict.fromkeys(config["global"], "1s")
        urls = [worker.system_url for worker in workers], [frontend.url]
        for job, own in zip(config["scrape_configs"], urls, strict=True):
            job["static_configs"][0]["targets"] = [url.removeprefix("http://") for url in own]
        shutil.copy(ROOT / "deploy/monitoring/rules.yaml", tmp_path)
        prometheus = Prometheus(stack, config)
        sick.engine.inject("error", times=10**6)
        wait_until(lambda: frontend.answers() and sick.status["state"] == "ejected")
        ((labels, _),) = wait_until(lambda: prometheus.query('ALERTS{alertstate="firing"}'))
        address = sick.system_url.removeprefix("http://")
        assert (labels["alertname"], labels["pod"]) == ("TrtllmWorkerEjected", address)


@pytest.mark.exhaustive
def test_every_panel_and_every_series_of_an_alert_has_data_from_live_pods(tmp_path):
    def without_data():
        return [query for query in wanted if not prometheus.query(query)]

    variables = {"$namespace": "llm", "$model": ".*", "$pod": ".*", "$__rate_interval": "1m"}
    panels = [re.sub(r"\$\w+", lambda m: variables[m[0]], query) for query in QUERIES]
    wanted = panels + re.findall(r"\w+\{.*?\}", " ".join(a["expr"] for a in ALERTS.values()))
    with Stack(tmp_path) as stack:
        components = ["monitoring", "kv-routing"]
        overlay = write_overlay(
            tmp_path / "overlay", "bases/operator", components, {"MODEL": stack.model}
        )
        objects = render(overlay)
        machine = Machine(stack, objects)
        frontend, worker = pods = [
            Pod(machine, pod, name) for name, pod in pods_of(objects).items()
        ]
        for pod in pods:
            pod.manifest["metadata"]["namespace"] = "llm"
        frontend.start(frontend.main)
        worker.run()
        prometheus = Prometheus(stack, config_for(objects, pods))
        client = Client(frontend.url(8000), stack.model)
        wait_until(client.answers)
        http.post(f"{worker.url('admin')}/faults", json={"kind": "status", "code": "INTERNAL"})
        wait_until(lambda: not client.answers(), "a failed request")
        wait_until(client.answers)
        with steady_load(client), suppress(AssertionError):
            wait_until(lambda: not without_data())
        assert without_data() == []
        ours = prometheus.query('{__name__=~"sidecar_.*|trtllm_.*"}')
        assert {(labels["model"], labels["role"]) for labels, _ in ours} == {(stack.model, "agg")}
