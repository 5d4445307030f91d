"""Which pods count as lost. tests/deploy/test_kubernetes_discovery.py loses a real one."""

from datetime import datetime, timedelta, timezone

import msgspec
import pytest

from sidecar.worker.membership import lost_nodes
from sidecar.worker.membership.lost_nodes import Pod


def conditions(containers_ready, ready, **fields):
    return [
        {"type": "ContainersReady", "status": str(containers_ready)},
        {"type": "Ready", "status": str(ready), **fields},
    ]


LONG_AGO = "2020-01-01T00:00:00Z"
STARTING = conditions(False, False, reason="ContainersNotReady")
CASES = {
    "pending": ([], None, False),
    "starting": (STARTING, None, False),
    "held by a gate": (conditions(True, False, reason="ReadinessGatesNotReady"), None, False),
    "serving": (conditions(True, True), None, False),
    "draining": (conditions(True, True), "2999-01-01T00:00:00Z", False),
    "lost while it served": (conditions(True, False), None, True),
    "lost while it started": (STARTING, LONG_AGO, True),
}


@pytest.mark.parametrize("case", CASES)
def test_a_pod_is_lost_only_if_no_kubelet_looks_after_it(case):
    found, grace_ends, is_lost = CASES[case]
    fields = {
        "metadata": {"name": "pod", "creationTimestamp": LONG_AGO, "deletionTimestamp": grace_ends},
        "status": {"conditions": found},
    }
    assert msgspec.convert(fields, Pod).is_lost is is_lost


@pytest.mark.parametrize(
    ("own_pod", "entry_secs", "is_deleted"),
    [("other", 90, True), ("other", 30, False), ("pod", 90, False)],
    ids=["an old entry", "one that was made again", "we count as lost too"],
)
def test_which_entry_of_a_lost_pod_is_deleted(
    monkeypatch, tmp_path, own_pod, entry_secs, is_deleted
):
    created = datetime.now(timezone.utc) - timedelta(seconds=entry_secs)
    entry = {"metadata": {"name": "pod", "creationTimestamp": created}}
    pods = {"items": [entry | {"status": {"conditions": conditions(True, False)}}]}
    methods = []

    def call(method, path):
        methods.append(method)
        return msgspec.json.encode(pods if "/pods?" in path else entry)

    (tmp_path / "namespace").write_text("ours")
    monkeypatch.setattr(lost_nodes, "SERVICE_ACCOUNT", tmp_path)
    monkeypatch.setattr(lost_nodes, "_call", call)
    monkeypatch.setenv("POD_NAME", own_pod)
    lost_nodes._remove_lost_workers()
    assert ("DELETE" in methods) is is_deleted
