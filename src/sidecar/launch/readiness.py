"""Waits until every worker serves and the frontend lists the model, and says what is late."""

import time
from typing import Any

from sidecar.common.fetching import FetchFailed, fetch_json
from sidecar.common.text import printable
from sidecar.launch.commands import StackPlan
from sidecar.launch.engine_config import DEFAULT_CONTEXT_LENGTH
from sidecar.launch.processes import ProcessGroup, say
from sidecar.launch.workers import Worker

POLL_SECS = 0.2
_REMINDER_SECS = 30


def _get(url: str) -> dict[str, Any]:
    try:
        return fetch_json(url)
    except FetchFailed:
        return {}


def _status_of(worker: Worker) -> dict[str, Any]:
    return _get(f"http://127.0.0.1:{worker.probe_port}/status")


def _waits(plan: StackPlan) -> list[str]:
    waits = []
    for worker in plan.workers:
        if (status := _status_of(worker)).get("state") != "serving":
            reason = status.get("reason", "its sidecar is starting")
            waits.append(f"{worker.name}: {printable(reason, 600)}")
    if waits or not plan.launch.has_frontend:
        return waits
    if not (models := _get(f"{plan.url}/v1/models")):
        return [f"the frontend to answer at {plan.url}"]
    if not models.get("data"):
        return ["the frontend to load the model; if it cannot, its own warning says why"]
    return []


def _length_note(plan: StackPlan) -> str | None:
    """Only a sidecar has the model's files."""
    worker = next((w for w in plan.workers if w.settings.has_default_length), None)
    own = worker and _status_of(worker).get("model_context_length")
    if not own or own <= DEFAULT_CONTEXT_LENGTH:
        return None
    return (
        f"the context length is our default of {DEFAULT_CONTEXT_LENGTH}, and the model's own is "
        f"{own}; pass --context-length to serve longer requests"
    )


def wait_until_listed(plan: StackPlan, group: ProcessGroup) -> None:
    began = time.monotonic()
    said_at: dict[str, float] = {}
    length_note = None
    while True:
        group.check()
        waits = _waits(plan)
        if not length_note and (length_note := _length_note(plan)):
            say(length_note)
        if not waits:
            return
        now = time.monotonic()
        for wait in waits:
            if wait not in said_at or now - said_at[wait] > _REMINDER_SECS:
                said_at[wait] = now
                say(f"{now - began:.0f} s: waiting for {wait}")
        time.sleep(POLL_SECS)


def serves_chat(plan: StackPlan) -> bool:
    """A sidecar turns chat off for a model that has no chat template."""
    setting = _status_of(plan.workers[-1]).get("settings", {}).get("endpoint_types", {})
    return "chat" in setting.get("value", plan.launch.config.endpoint_types)
