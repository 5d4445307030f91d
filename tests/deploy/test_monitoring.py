import json
import re
import subprocess

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.support.host import ROOT
from tests.support.ports import free_port
from tests.support.services import program
from tests.support.stack import Stack, http
from tests.support.waiting import wait_until

RULES = yaml.safe_load((ROOT / "deploy/monitoring/alerts.yaml").read_text())["spec"]
ALERTS = {rule["alert"]: rule for rule in RULES["groups"][0]["rules"]}
PANELS = json.loads((ROOT / "deploy/monitoring/dashboard.json").read_text())["panels"]
QUERIES = [target["expr"] for panel in PANELS for target in panel["targets"]]
# For each alert: a metric, its labels, and its values by the minute when it fires and when not.
CASES = {
    "TrtllmEngineDown": ("sidecar_state", {"state": "withdrawn"}, "1x30", "0x29 1"),
    "TrtllmEngineNotStarting": ("sidecar_state", {"state": "waiting"}, "1x30", "0x20 1x9"),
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
}


def promtool(folder, *arguments, **files):
    for name, content in files.items():
        (folder / name).write_text(yaml.safe_dump(content))
    command = [program("promtool", "Debian's prometheus"), *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("alert", ALERTS)
def test_an_alert_fires_on_its_fault_alone(tmp_path, alert):
    metric, labels, faulty, healthy = CASES[alert]
    labels, rule, series = {**labels, "job": "trtllm-sidecar"}, ALERTS[alert], []
    for pod, values in (("faulty", faulty), ("healthy", healthy)):
        selector = ",".join(f'{name}="{value}"' for name, value in {**labels, "pod": pod}.items())
        series.append({"series": f"{metric}{{{selector}}}", "values": values})
    firing = {
        "exp_labels": {**labels, **rule["labels"], "pod": "faulty"},
        "exp_annotations": rule["annotations"],
    }
    check = {"eval_time": "30m", "alertname": alert, "exp_alerts": [firing]}
    test = {"interval": "1m", "input_series": series, "alert_rule_test": [check]}
    cases = {"rule_files": ["rules"], "tests": [test]}
    promtool(tmp_path, "test", "rules", "cases", rules=RULES, cases=cases)


def test_the_rules_and_the_dashboards_queries_parse(tmp_path):
    queries = (query.replace("$__rate_interval", "1m") for query in QUERIES)
    records = [{"record": f"panel{n}", "expr": query} for n, query in enumerate(queries)]
    rules = {"groups": [*RULES["groups"], {"name": "dashboard", "rules": records}]}
    promtool(tmp_path, "check", "rules", "rules", rules=rules)


def test_every_metric_and_label_in_them_is_on_a_live_workers_page(tmp_path):
    def missing():
        page = text_string_to_metric_families(http.get(f"{worker.system_url}/metrics").text)
        samples = [sample for family in page for sample in family.samples]
        return [
            (name, labels)
            for name, labels in wanted
            if not any(s.name == name and labels.items() <= s.labels.items() for s in samples)
        ]

    text = " ".join([*QUERIES, *(rule["expr"] for rule in ALERTS.values())])
    ours = r'(state|outcome|reason)="(\w+)"'
    selectors = re.findall(r"(\w+)\{(.*?)\}", text)
    wanted = [(name, dict(re.findall(ours, labels))) for name, labels in selectors if name != "up"]
    assert len(wanted) > 20
    with Stack(tmp_path) as stack:
        events = f"tcp://127.0.0.1:{free_port()}"
        worker = stack.worker(kv_events_endpoint=events, load_metrics=True)
        worker.wait_for_state("serving")
        wait_until(lambda: worker.metric("sidecar_load_age_seconds") is not None)
        assert missing() == []
