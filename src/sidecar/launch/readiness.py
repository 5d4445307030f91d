"""Waits until every worker serves and the frontend lists the model, and says what is late."""

import time
from typing import Any

from sidecar.launch.commands import StackPlan
from sidecar.launch.fetching import FetchFailed, fetch
from sidecar.launch.processes import ProcessGroup, say
from sidecar.launch.workers import Worker
from sidecar.text import printable

POLL_SECS = 0.2
_REMINDER_SECS = 30


def _get(url: str) -> dict[str, Any]:
    try:
        return fetch(url)
    except FetchFailed:
        return {}


def _wait_of(worker: Worker) -> str | None:
    status = _get(f"http://127.0.0.1:{worker.probe_port}/status")
    if status.get("state") == "serving":
        return None
    return f"{worker.name}: {printable(status.get('reason', 'its sidecar is starting'), 200)}"


def wait_until_listed(plan: StackPlan, group: ProcessGroup) -> None:
    began, said_at = time.monotonic(), dict[str, float]()
    while True:
        group.check()
        waits = list(filter(None, map(_wait_of, plan.workers)))
        if not waits and _get(f"{plan.url}/v1/models").get("data"):
            return
        now = time.monotonic()
        for wait in waits or ["the frontend to list the model"]:
            if wait not in said_at or now - said_at[wait] > _REMINDER_SECS:
                said_at[wait] = now
                say(f"{now - began:.0f} s: waiting for {wait}")
        time.sleep(POLL_SECS)
