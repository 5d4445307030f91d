"""Runs a plan: starts it, says what it waits for, and watches it until the end."""

import json
import shlex
import subprocess
import threading
import time
from http.client import HTTPException
from typing import Any

from sidecar.launch.commands import StackPlan
from sidecar.launch.processes import ProcessDied, ProcessGroup, say
from sidecar.launch.readiness import fetch, waits_of
from sidecar.text import printable

_POLL_SECS = 0.2
_REMINDER_SECS = 30


def _wait_until_ready(plan: StackPlan, group: ProcessGroup) -> None:
    began, said_at = time.monotonic(), dict[str, float]()
    while True:
        waits = waits_of(plan)
        group.check()
        if not waits:
            return
        now = time.monotonic()
        for wait in waits:
            if wait not in said_at or now - said_at[wait] > _REMINDER_SECS:
                said_at[wait] = now
                say(f"{now - began:.0f} s: waiting for {wait}")
        time.sleep(_POLL_SECS)


def _chat(plan: StackPlan, question: str) -> dict[str, Any]:
    messages = [{"role": "user", "content": question}]
    model = plan.launch.config.model_name
    return {"model": model, "messages": messages, "temperature": 0, "max_tokens": 64}


def _ask(plan: StackPlan, question: str) -> None:
    try:
        reply = fetch(f"{plan.url}/v1/chat/completions", _chat(plan, question), timeout=300)
        answer = reply["choices"][0]["message"].get("content") or ""
    except (OSError, HTTPException) as error:
        say(f"--ask failed: {printable(error)}")
    else:
        print(f"\n> {question}\n{printable(answer, 2000)}", flush=True)


def _announce(plan: StackPlan, question: str | None) -> None:
    if question:
        _ask(plan, question)
    body = json.dumps(_chat(plan, question or "Hello"))
    url = plan.url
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
