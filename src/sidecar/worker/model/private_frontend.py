"""Dynamo's real frontend with a discovery of its own and scripted workers, in a child process.

Workaround, to 1.7: Dynamo computes a card only by registering it, the frontend says only in its log
why it cannot load a model, and nowhere why it cannot render a chat.
"""

import asyncio
import json
import os
import pkgutil
import site
import sys
import tempfile
import time
from asyncio.subprocess import Process
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any

from sidecar.common import FAST_POLL_SECS, REPLY_SECS, SidecarError, printable
from sidecar.common.network import FetchFailed, fetch, reserve_port
from sidecar.common.tasks import run_together, run_until_one_ends, spawn, wait_until, watch_spawned
from sidecar.dynamo_io.cards import Card, add_card
from sidecar.dynamo_io.frontend import listed_models, serve_frontend
from sidecar.dynamo_io.runtime import Endpoint, Runtime
from sidecar.dynamo_io.servers import ON_LOOPBACK, Planes

# A child takes about a second, and far longer from a cold network disk.
_CHILD_TIMEOUT_SECS = 120
_CHILD_PROGRAM = f"import {__name__} as module; module.run_as_child()"
_MAX_LINE_BYTES = 1 << 24
_CHILD_VARIABLES = {"DYN_LOG": "error,dynamo_llm::discovery=warn", "DYN_LOGGING_JSONL": "1"}
Json = dict[str, Any]


@dataclass
class ChildReport:
    card: dict[str, Any] = field(default_factory=dict)
    # What the program has to say, once it is through.
    result: dict[str, Any] | None = None
    # Why the frontend cannot load the model.
    error: SidecarError | None = None
    # Such as a traceback.
    other_lines: list[str] = field(default_factory=list)


def _child_variables() -> dict[str, str]:
    theirs = ("DYN_", "OTEL_", "NATS_", "ETCD_")
    variables = {name: value for name, value in os.environ.items() if not name.startswith(theirs)}
    # A worker that serves its files to the frontend by itself lists more of them in its card.
    if os.environ.get("DYN_SYSTEM_PORT", "").strip().isdigit():
        variables["DYN_SYSTEM_PORT"] = "0"
    for name in os.environ.keys() & {"DYN_SELF_HOST_METADATA", "DYN_PARSER_VERSION"}:
        variables[name] = os.environ[name]
    # The child gets another HOME, and must still find packages that were installed under ours.
    variables["PYTHONUSERBASE"] = site.getuserbase()
    return variables | _CHILD_VARIABLES | ON_LOOPBACK


async def run_private(function: str, job: dict[str, Any]) -> ChildReport:
    """Has a child await `function`, given as MODULE:NAME, with the job. It runs until it tells its
    result, or until its frontend refuses a model."""
    report = ChildReport()
    variables = _child_variables()
    with ExitStack() as cleanup:
        try:
            # The frontend copies the files into a cache there.
            variables["HOME"] = cleanup.enter_context(tempfile.TemporaryDirectory())
        except OSError:
            job = job | {"loads": False}
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-c", _CHILD_PROGRAM, function, json.dumps(job)),
            env=variables,
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            # On one pipe, a line of Dynamo's log could land in the middle of the program's.
            stderr=asyncio.subprocess.PIPE,
            limit=_MAX_LINE_BYTES,
        )
        try:
            assert process.stdout
            assert process.stderr
            readers = (_read(pipe, report, process) for pipe in (process.stdout, process.stderr))
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(run_together(*readers), _CHILD_TIMEOUT_SECS)
        finally:
            _end(process)
            await process.wait()
    if not report.result and any(line.startswith("Traceback") for line in report.other_lines):
        raise RuntimeError(f"the model's check has crashed: {' | '.join(report.other_lines[-3:])}")
    return report


def _end(process: Process) -> None:
    with suppress(ProcessLookupError):
        process.kill()


async def _read(pipe: asyncio.StreamReader, report: ChildReport, process: Process) -> None:
    async for line in pipe:
        try:
            fields = dict(json.loads(line))
        except (ValueError, TypeError):
            report.other_lines.append(printable(line.decode(errors="replace").rstrip()))
            continue
        report.card = fields.get("card", report.card)
        if not (report.result or report.error):
            report.result = fields.get("result")
            # Of the frontend's warnings, only one that a model failed to load names a group.
            if "group" in fields and "error" in fields:
                report.error = SidecarError(fields["error"], "fetch or correct the model's files")
            elif "refusal" in fields:
                report.error = SidecarError(*fields["refusal"])
            if report.result or report.error:
                _end(process)


@dataclass
class Exchange:
    # What the worker was sent, if the frontend got that far.
    request: Json = field(default_factory=dict)
    # The HTTP reply, or each event of a streamed one.
    replies: list[Json] = field(default_factory=list)
    error: str | None = None


class _ScriptedEndpoint:
    def __init__(self) -> None:
        self.answer: Sequence[Json] = ()
        self.request: Json = {}

    async def generate(self, request: Json) -> AsyncIterator[Json]:
        self.request = request
        for chunk in self.answer or [{"token_ids": [], "finish_reason": "stop"}]:
            yield chunk


class PrivateFrontend:
    def __init__(self) -> None:
        self._runtime = Runtime(Planes("mem", "tcp", "zmq"))
        self._workers: dict[str, _ScriptedEndpoint] = {}
        self._port = reserve_port()
        self._url = f"http://127.0.0.1:{self._port}"

    def start(self) -> None:
        spawn(serve_frontend(self._runtime, "127.0.0.1", self._port))

    async def add(self, card: Card) -> Endpoint:
        endpoint = Endpoint(self._runtime, f"private{len(self._workers)}.backend.generate")
        self._workers[card.model_name] = worker = _ScriptedEndpoint()
        await add_card(endpoint, card, set())
        spawn(endpoint.serve(worker.generate))
        return endpoint

    async def loaded(self, names: Sequence[str], timeout_secs: float | None) -> bool:
        """Whether the frontend has them all by then. Only its log says why it cannot load one."""

        async def lists_all() -> bool:
            with suppress(FetchFailed):
                return set(names) <= set(await asyncio.to_thread(listed_models, self._url))
            return False

        return await wait_until(lists_all, timeout_secs)

    async def chat(self, name: str, body: Json, answer: Sequence[Json] = ()) -> Exchange:
        """One at a time for each model. `answer` has the worker's chunks."""
        worker = self._workers[name]
        worker.answer = answer
        worker.request = {}
        url = f"{self._url}/v1/chat/completions"
        deadline = time.monotonic() + REPLY_SECS
        while True:
            try:
                content = await asyncio.to_thread(fetch, url, {"model": name, **body}, REPLY_SECS)
                break
            except FetchFailed as error:
                # The frontend lists a model a moment before it knows the worker.
                if error.status not in (404, 503) or time.monotonic() > deadline:
                    return Exchange(worker.request, error=str(error))
                await asyncio.sleep(FAST_POLL_SECS)
        lines = (line.removeprefix(b"data: ") for line in content.splitlines())
        return Exchange(worker.request, [json.loads(line) for line in lines if line[:1] == b"{"])


def tell_parent(**fields: object) -> None:
    print(json.dumps(fields), flush=True)


def run_as_child() -> None:
    work = pkgutil.resolve_name(sys.argv[1])(json.loads(sys.argv[2]))
    loop = asyncio.new_event_loop()
    # The input closes when the parent has gone.
    loop.add_reader(sys.stdin, os._exit, 1)
    try:
        loop.run_until_complete(run_until_one_ends(watch_spawned(), work))
    except SidecarError as error:
        tell_parent(refusal=(error.cause, error.remedy))
    os._exit(0)
