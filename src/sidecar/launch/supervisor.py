"""Runs a plan: starts it, says what it waits for, and watches it until the end."""

import json
import shlex
import subprocess
import threading
import time
import urllib.request
from http.client import HTTPException
from typing import Any

from sidecar.launch.commands import StackPlan
from sidecar.launch.processes import ProcessDied, ProcessGroup, say
from sidecar.launch.workers import Worker
from sidecar.openengine.address import Address
from sidecar.text import printable

_POLL_SECS = 0.2
_REMINDER_SECS = 30
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def _get(url: str) -> dict[str, Any]:
    try:
        with _DIRECT.open(url, timeout=2) as reply:
            return dict(json.load(reply))
    except (OSError, HTTPException, TypeError, ValueError):
        return {}


def _url_of(plan: StackPlan) -> str:
    host = plan.launch.http_host
    reachable = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://{Address(reachable, plan.launch.http_port)}"


def _wait_of(worker: Worker) -> str | None:
    status = _get(f"http://127.0.0.1:{worker.probe_port}/status")
    if status.get("state") == "serving":
        return None
    return f"{worker.name}: {printable(status.get('reason', 'its sidecar is starting'), 200)}"


def _wait_until_ready(plan: StackPlan, group: ProcessGroup) -> None:
    began, said_at = time.monotonic(), dict[str, float]()
    while True:
        group.check()
        waits = list(filter(None, map(_wait_of, plan.workers)))
        if not waits and _get(f"{_url_of(plan)}/v1/models").get("data"):
            return
        now = time.monotonic()
        for wait in waits or ["the frontend to list the model"]:
            if wait not in said_at or now - said_at[wait] > _REMINDER_SECS:
                said_at[wait] = now
                say(f"{now - began:.0f} s: waiting for {wait}")
        time.sleep(_POLL_SECS)


def _chat(plan: StackPlan, question: str) -> dict[str, Any]:
    messages = [{"role": "user", "content": question}]
    model = plan.launch.config.model_name
    return {"model": model, "messages": messages, "temperature": 0, "max_tokens": 64}


def _ask(plan: StackPlan, question: str) -> None:
    request = urllib.request.Request(
        f"{_url_of(plan)}/v1/chat/completions",
        json.dumps(_chat(plan, question)).encode(),
        {"content-type": "application/json"},
    )
    try:
        with _DIRECT.open(request, timeout=300) as reply:
            answer = json.load(reply)["choices"][0]["message"].get("content") or ""
    except (OSError, HTTPException) as error:
        say(f"--ask failed: {printable(error)}")
    else:
        print(f"\n> {question}\n{printable(answer, 2000)}", flush=True)


def _announce(plan: StackPlan, question: str | None) -> None:
    if question:
        _ask(plan, question)
    body = json.dumps(_chat(plan, question or "Hello"))
    url = _url_of(plan)
    curl = [
        "curl",
        f"{url}/v1/chat/completions",
        "-H",
        "content-type: application/json",
        "-d",
        body,
    ]
    print(f"\nTry it:\n  {shlex.join(curl)}\n\nServing at {url}. Press Ctrl-C to stop.", flush=True)


def supervise(plan: StackPlan) -> int:
    config = plan.launch.config
    for path, text in plan.files().items():
        path.write_text(text)
    for preparation in plan.preparations():
        subprocess.run(preparation, check=True)
    with ProcessGroup(plan.folder, config.drain_grace_secs + config.drain_timeout_secs) as group:
        try:
            for command in plan.commands():
                group.start(command)
            _wait_until_ready(plan, group)
            # On a thread, so that a slow answer delays no Ctrl-C.
            question = plan.launch.question
            threading.Thread(target=_announce, args=(plan, question), daemon=True).start()
            while True:
                group.check()
                time.sleep(_POLL_SECS)
        except KeyboardInterrupt:
            say("open requests may finish; press Ctrl-C again to stop at once")
            failure = None
        except (ProcessDied, OSError) as error:
            say(failure := str(error))
    say(f"stopped, because {failure}" if failure else "stopped")
    return 1 if failure else 0
