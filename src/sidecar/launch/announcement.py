"""Tries a started stack as a client would, and then tells the user how to reach it."""

import json
import os
import shlex
import threading
from http import HTTPStatus
from typing import Any

from sidecar.common.fetching import FetchFailed, fetch_json
from sidecar.common.text import printable
from sidecar.launch.commands import StackPlan
from sidecar.launch.processes import TRIAL_MARK, say
from sidecar.launch.readiness import serves_chat

_ANSWER_SECS = 300
_TRIAL_PAUSES_SECS = (0, 0.2, 0.5, 1, 2, 4, 8)
_NOT_YET = (HTTPStatus.NOT_FOUND, HTTPStatus.SERVICE_UNAVAILABLE)


def _request(plan: StackPlan, text: str, max_tokens: int = 64) -> tuple[str, dict[str, Any]]:
    """The URL and body of a chat or, where that route is off, of a completion."""
    config = plan.launch.config
    body = {"model": config.model_name, "temperature": 0, "max_tokens": max_tokens}
    if serves_chat(plan):
        messages = [{"role": "user", "content": text}]
        return f"{plan.url}/v1/chat/completions", {**body, "messages": messages}
    return f"{plan.url}/v1/completions", {**body, "prompt": text}


def _send_trial(plan: StackPlan, stopping: threading.Event) -> None:
    """The frontend lists a model, and calls it ready, while its prefill router still gives 503."""
    say("waiting for the answer to a trial request")
    url, body = _request(plan, "Hello", max_tokens=1)
    for pause in _TRIAL_PAUSES_SECS:
        if stopping.wait(pause):
            return
        try:
            fetch_json(f"{url}?{TRIAL_MARK}", body, _ANSWER_SECS)
            return
        except FetchFailed as error:
            failure = error
        if failure.status not in _NOT_YET:
            break
    if not stopping.is_set():
        say(f"warning: the trial request failed, and others may too: {failure}")


def _ask(plan: StackPlan, question: str) -> None:
    say("waiting for the answer to --ask")
    try:
        choice = fetch_json(*_request(plan, question), _ANSWER_SECS)["choices"][0]
    except FetchFailed as error:
        say(f"--ask failed: {error}")
    else:
        answer = choice["message"].get("content") if "message" in choice else choice.get("text")
        print(f"\n> {question}\n{printable(answer or '', 2000)}", flush=True)


def _planes(plan: StackPlan) -> list[str]:
    """The variables of ours that the whole fleet must share."""
    names = ["DYN_RESPONSE_PLANE"]
    if plan.launch.etcd:
        names += ["DYN_REQUEST_PLANE", "DYN_EVENT_PLANE", "NATS_SERVER"]
    given = {name: os.environ[name] for name in names if os.environ.get(name)}
    # A URL may hold a password.
    return [
        f"{n}={'AS_BEFORE' if '@' in value else shlex.quote(value)}" for n, value in given.items()
    ]


def _print_next_steps(plan: StackPlan) -> None:
    launch = plan.launch
    variables = plan.dynamo_variables()
    wanted = ("DYN_FILE_KV", "ETCD_ENDPOINTS", "DYN_TCP_RESPONSE_STREAM_HOST")
    status = [f"{name}={shlex.quote(variables[name])}" for name in wanted if name in variables]
    status += _planes(plan)
    status.append(f"trtllm-sidecar status --discovery-backend {variables['DYN_DISCOVERY_BACKEND']}")
    if launch.has_frontend:
        status.append(f"--frontend-url {shlex.quote(plan.url)}")
    print(f"\nSee the workers:\n  {' '.join(status)}")
    if launch.etcd:
        name = f"--served-model-name={launch.config.model_name}"
        command = ["trtllm-sidecar", "up", plan.model_path, name, *launch.worker_options]
        print("\nAdd as many again, on another host or with other CUDA_VISIBLE_DEVICES:")
        print(" ", *_planes(plan), shlex.join([*command, f"--etcd={launch.etcd}", "--no-frontend"]))


def announce(plan: StackPlan, stopping: threading.Event) -> None:
    if not plan.launch.has_frontend:
        _print_next_steps(plan)
        print("\nServing through the frontends of that etcd. Press Ctrl-C to stop.", flush=True)
        return
    _send_trial(plan, stopping)
    question = plan.launch.question
    if question and not stopping.is_set():
        _ask(plan, question)
    if not stopping.is_set():
        url, body = _request(plan, question or "Hello")
        curl = ["curl", url, "-H", "content-type: application/json", "-d", json.dumps(body)]
        print(f"\nTry it:\n  {shlex.join(curl)}")
        _print_next_steps(plan)
        print(f"\nServing at {plan.url}. Press Ctrl-C to stop.", flush=True)
