"""Runs a program that has a private frontend in a child process, and reads what it reports."""

import asyncio
import json
import os
import site
import sys
import tempfile
from asyncio.subprocess import Process
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any

from sidecar.common import SidecarError, printable
from sidecar.common.tasks import run_together
from sidecar.dynamo_io.servers import ON_LOOPBACK

# It takes about a second, and far longer from a cold network disk.
_TRIAL_TIMEOUT_SECS = 120
_MAX_LINE_BYTES = 1 << 24
_TRIAL_VARIABLES = {"DYN_LOG": "error,dynamo_llm::discovery=warn", "DYN_LOGGING_JSONL": "1"}


@dataclass
class Trial:
    card: dict[str, Any] = field(default_factory=dict)
    # What the program has to say, once it is through.
    result: dict[str, Any] | None = None
    # Why the frontend cannot load the model.
    error: SidecarError | None = None
    # Such as a traceback.
    other_lines: list[str] = field(default_factory=list)


def _trial_variables() -> dict[str, str]:
    theirs = ("DYN_", "OTEL_", "NATS_", "ETCD_")
    variables = {name: value for name, value in os.environ.items() if not name.startswith(theirs)}
    # A worker that serves its files to the frontend by itself lists more of them in its card.
    if os.environ.get("DYN_SYSTEM_PORT", "").strip().isdigit():
        variables["DYN_SYSTEM_PORT"] = "0"
    for name in os.environ.keys() & {"DYN_SELF_HOST_METADATA", "DYN_PARSER_VERSION"}:
        variables[name] = os.environ[name]
    # The trial gets another HOME, and must still find packages that were installed under ours.
    variables["PYTHONUSERBASE"] = site.getuserbase()
    return variables | _TRIAL_VARIABLES | ON_LOOPBACK


async def run_private(module: str, job: dict[str, Any]) -> Trial:
    """Runs a program that has a private frontend, to its result or the frontend's first refusal."""
    trial = Trial()
    variables = _trial_variables()
    with ExitStack() as cleanup:
        try:
            # The frontend copies the files into a cache there.
            variables["HOME"] = cleanup.enter_context(tempfile.TemporaryDirectory())
        except OSError:
            job = job | {"loads": False}
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", module, json.dumps(job)),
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
            readers = (_read(pipe, trial, process) for pipe in (process.stdout, process.stderr))
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(run_together(*readers), _TRIAL_TIMEOUT_SECS)
        finally:
            _end(process)
            await process.wait()
    if not trial.result and any(line.startswith("Traceback") for line in trial.other_lines):
        raise RuntimeError(f"the model's trial has crashed: {' | '.join(trial.other_lines[-3:])}")
    return trial


def _end(process: Process) -> None:
    with suppress(ProcessLookupError):
        process.kill()


async def _read(pipe: asyncio.StreamReader, trial: Trial, process: Process) -> None:
    async for line in pipe:
        try:
            fields = dict(json.loads(line))
        except (ValueError, TypeError):
            trial.other_lines.append(printable(line.decode(errors="replace").rstrip()))
            continue
        trial.card = fields.get("card", trial.card)
        if not (trial.result or trial.error):
            trial.result = fields.get("result")
            # Of the frontend's warnings, only one that a model failed to load names a group.
            if "group" in fields and "error" in fields:
                trial.error = SidecarError(fields["error"], "fetch or correct the model's files")
            elif "refusal" in fields:
                trial.error = SidecarError(*fields["refusal"])
            if trial.result or trial.error:
                _end(process)
