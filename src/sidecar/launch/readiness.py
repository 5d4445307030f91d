"""Asks a starting stack, over HTTP, what still keeps it from answering."""

import json
import urllib.request
from http import HTTPStatus
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError

from sidecar.launch.commands import StackPlan
from sidecar.launch.processes import say
from sidecar.launch.workers import Worker
from sidecar.text import printable

_TRIAL_SECS = 30
_NOT_YET = (HTTPStatus.NOT_FOUND, HTTPStatus.SERVICE_UNAVAILABLE)
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def fetch(url: str, body: dict[str, Any] | None = None, timeout: float = 2) -> Any:
    """The JSON reply to a GET or, with a body, to a POST."""
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"content-type": "application/json"})
    with _DIRECT.open(request, timeout=timeout) as reply:
        return json.load(reply)


def _get(url: str) -> dict[str, Any]:
    try:
        return dict(fetch(url))
    except (OSError, HTTPException, TypeError, ValueError):
        return {}


def _wait_for_worker(worker: Worker) -> str | None:
    status = _get(f"http://127.0.0.1:{worker.probe_port}/status")
    if status.get("state") == "serving":
        return None
    return f"{worker.name}: {printable(status.get('reason', 'its sidecar is starting'), 200)}"


def _wait_for_frontend(plan: StackPlan) -> str | None:
    if not _get(f"{plan.url}/v1/models").get("data"):
        return "the frontend to list the model"
    # It lists the model, and calls it ready, while its prefill router still answers 503.
    config = plan.launch.config
    trial: dict[str, Any] = {"model": config.model_name, "max_tokens": 1}
    if "completions" in config.endpoint_types:
        route, trial["prompt"] = "completions", "Hello"
    else:
        route, trial["messages"] = "chat/completions", [{"role": "user", "content": "Hello"}]
    try:
        fetch(f"{plan.url}/v1/{route}", trial, _TRIAL_SECS)
    except (OSError, HTTPException, ValueError) as error:
        if not isinstance(error, HTTPError) or error.code in _NOT_YET:
            return f"an answer to a trial request: {printable(error)}"
        say(f"warning: a trial request failed, and others may too: {printable(error)}")
    return None


def waits_of(plan: StackPlan) -> list[str]:
    waits = [wait for worker in plan.workers if (wait := _wait_for_worker(worker))]
    return waits or list(filter(None, [_wait_for_frontend(plan)]))
