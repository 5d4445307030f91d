"""Which pods count as lost. tests/deploy/test_kubernetes_discovery.py loses a real one."""

import msgspec
import pytest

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
