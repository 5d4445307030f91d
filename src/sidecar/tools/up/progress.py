"""What `up` tells its user: the plan, what it waits for, and how to reach the stack that serves."""

import json
import os
import shlex
import threading
import time
from collections.abc import Iterator
from http import HTTPStatus
from typing import Any

from sidecar.common import POLL_SECS, REMINDER_SECS, Role, printable
from sidecar.common.network import FetchFailed, fetch_json
from sidecar.tools.up import WorkerPlan
from sidecar.tools.up.commands import LOAD_FLAG, METRICS_FLAG, StackPlan
from sidecar.tools.up.processes import FIRST_REQUEST_MARK, ProcessGroup, say

# An engine may compile kernels for its first request.
_ANSWER_SECS = 300
_FIRST_REQUEST_PAUSES_SECS = (0, 0.2, 0.5, 1, 2, 4, 8)
_NOT_YET = (HTTPStatus.NOT_FOUND, HTTPStatus.SERVICE_UNAVAILABLE)


def _unlike_legs(plan: StackPlan) -> Iterator[str]:
    prefill = plan.workers[0]
    backends = {str(worker.settings.get("guided_decoding_backend")) for worker in plan.workers}
    if len(backends) > 1:
        yield (
            "prefill and decode differ in guided_decoding_backend, so constraints get a 400, and "
            "strict tools are not held to their schemas; give both the same"
        )
    elif prefill.role is Role.PREFILL and prefill.settings.args.hides_broken_constraints:
        yield (
            "a speculative prefill engine lets a broken constraint through. These decode workers "
            "try each first; behind the Rust sidecar, an engine would die"
        )


def summary(plan: StackPlan) -> Iterator[str]:
    first, *others = (list(worker.settings.describe()) for worker in plan.workers)
    shared = [line for line in first if all(line in other for other in others)]
    yield from (f"engine config: {line}" for line in shared)
    for worker in plan.workers:
        own = (line for line in worker.settings.describe() if line not in shared)
        yield from (f"engine config of {worker.name}: {line}" for line in own)
        gpus = f"GPU {','.join(worker.gpus)}, " if worker.gpus else ""
        ports = f"gRPC {worker.grpc_port}, metrics {worker.system_port}, probes {worker.probe_port}"
        yield f"{worker.name}: {gpus}{ports}"
    warnings = (warning for worker in plan.workers for warning in worker.settings.warnings())
    yield from (f"warning: {warning}" for warning in dict.fromkeys(warnings))
    lengths = {worker.role: worker.settings.get("max_seq_len", 0) for worker in plan.workers}
    if 0 < lengths.get(Role.DECODE, 0) < lengths.get(Role.PREFILL, 0):
        yield (
            f"warning: max_seq_len is {lengths[Role.DECODE]} for decode and "
            f"{lengths[Role.PREFILL]} for prefill, so longer prompts are refused; raise decode's"
        )
    yield from (f"warning: {warning}" for warning in _unlike_legs(plan))
    has_events = any(worker.settings.events_asked_by for worker in plan.workers)
    if plan.launch.config.router_mode == "kv" and not has_events:
        yield "warning: with --router-mode kv alone, the router gets no KV events; use --kv-routing"
    gpus_taken = [gpu for worker in plan.workers for gpu in worker.gpus]
    if len(set(gpus_taken)) < len(gpus_taken):
        yield "engines share a GPU; give each a low kv_cache_config.free_gpu_memory_fraction"
    for flag, figures in ((LOAD_FLAG, "KV load"), (METRICS_FLAG, "metrics")):
        if flag not in plan.engine_flags:
            yield f"this engine has no {flag}, so it reports no {figures}"


def _get(url: str) -> dict[str, Any]:
    try:
        return fetch_json(url)
    except FetchFailed:
        return {}


def _status_of(worker: WorkerPlan) -> dict[str, Any]:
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


def wait_until_listed(plan: StackPlan, group: ProcessGroup) -> None:
    began = time.monotonic()
    said_at: dict[str, float] = {}
    while True:
        group.check()
        if not (waits := _waits(plan)):
            return
        now = time.monotonic()
        for wait in waits:
            if wait not in said_at or now - said_at[wait] > REMINDER_SECS:
                said_at[wait] = now
                say(f"{now - began:.0f} s: waiting for {wait}")
        time.sleep(POLL_SECS)


def serves_chat(plan: StackPlan) -> bool:
    """A sidecar turns chat off for a model that has no chat template."""
    setting = _status_of(plan.workers[-1]).get("settings", {}).get("endpoint_types", {})
    return "chat" in setting.get("value", plan.launch.config.endpoint_types)


def _request(plan: StackPlan, text: str, max_tokens: int = 64) -> tuple[str, dict[str, Any]]:
    """The URL and body of a chat or, where that route is off, of a completion."""
    config = plan.launch.config
    body = {"model": config.model_name, "temperature": 0, "max_tokens": max_tokens}
    if serves_chat(plan):
        messages = [{"role": "user", "content": text}]
        return f"{plan.url}/v1/chat/completions", {**body, "messages": messages}
    return f"{plan.url}/v1/completions", {**body, "prompt": text}


def _send_first_request(plan: StackPlan, stopping: threading.Event) -> None:
    """The frontend lists a model, and calls it ready, while its prefill router still gives 503."""
    say("waiting for the answer to a first request")
    url, body = _request(plan, "Hello", max_tokens=1)
    for pause in _FIRST_REQUEST_PAUSES_SECS:
        if stopping.wait(pause):
            return
        try:
            fetch_json(f"{url}?{FIRST_REQUEST_MARK}", body, _ANSWER_SECS)
            return
        except FetchFailed as error:
            failure = error
        if failure.status not in _NOT_YET:
            break
    if not stopping.is_set():
        say(f"warning: the first request failed, and others may too: {failure}")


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
    _send_first_request(plan, stopping)
    question = plan.launch.ask
    if question and not stopping.is_set():
        _ask(plan, question)
    if not stopping.is_set():
        url, body = _request(plan, question or "Hello")
        curl = ["curl", url, "-H", "content-type: application/json", "-d", json.dumps(body)]
        print(f"\nTry it:\n  {shlex.join(curl)}")
        _print_next_steps(plan)
        print(f"\nServing at {plan.url}. Press Ctrl-C to stop.", flush=True)
