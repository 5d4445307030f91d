"""Looks at this host before anything starts, and reports all that is wrong together."""

import asyncio
import errno
import importlib.util
import os
import re
import shlex
import shutil
import socket
import subprocess
from dataclasses import replace
from pathlib import Path

from sidecar.common import printable
from sidecar.common.network import reserve_port, reusing_socket
from sidecar.dynamo_io.servers import any_reachable
from sidecar.tools.up import Launch, WorkerPlan, gpus_needed, lay_out, ports_needed
from sidecar.tools.up.commands import ENGINE_PROGRAM, KV_BACKEND, RECENT_FLAGS, StackPlan
from sidecar.worker.config import ConfigError

DEFAULT_HTTP_PORT = 8000
# Below the ports that the kernel gives to outgoing connections.
DEFAULT_BASE_PORT = 20000
_PORTS_PER_CLAIM = 100
# The engine imports PyTorch before it prints its help.
_PROBE_SECS = 300
_HAS_BINDINGS = """
import importlib.util as util, pathlib, sys
engine = util.find_spec("tensorrt_llm")
folders = engine and engine.submodule_search_locations or []
own = [f for top in folders for f in pathlib.Path(top, "grpc").glob("**/openengine_pb2*.py")]
sys.exit(0 if own or util.find_spec("openengine") else 3)
"""


def why_not_free(port: int, host: str = "127.0.0.1") -> str | None:
    try:
        with reusing_socket(host) as probe:
            probe.bind((host, port))
    except (OSError, TypeError) as error:
        return getattr(error, "strerror", None) or str(error)
    return None


def _claim(port: int) -> bool:
    """Another `up` may have chosen a port, and not yet opened it. A claim lasts until we exit."""
    with socket.socket(socket.AF_UNIX) as claim:
        try:
            claim.bind(f"\0trtllm-sidecar-up-{port}")
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            return False
        claim.detach()
    return True


def free_port(preferred: int, host: str) -> int:
    is_ours = not why_not_free(preferred, host) and _claim(preferred)
    return preferred if is_ours else reserve_port(host)


def _run(*command: str) -> "subprocess.CompletedProcess[str]":
    try:
        return subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_PROBE_SECS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(command, 127, "", str(error))


class Preflight:
    """A dry run asks nothing of the host, and assumes TensorRT-LLM 1.4 and enough GPUs."""

    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._dry_run = launch.dry_run
        self._problems: list[str] = []

    def plan(self, folder: Path) -> StackPlan:
        gpus = self._gpus(gpus_needed(self._launch))
        workers = lay_out(self._launch, self._base_port(), gpus)
        launch = replace(self._launch, http_port=self._http_port())
        self._check_ports(workers)
        if launch.has_frontend:
            self._check_http_port(workers, launch.http_port)
        if launch.etcd and not self._dry_run:
            self._check_etcd(launch.etcd)
        engine_flags = self._engine_flags()
        backend = os.environ.get(KV_BACKEND) or "python"
        asker = next(filter(None, (worker.settings.events_asked_by for worker in workers)), None)
        if asker and not engine_flags and backend != "python":
            self._problems.append(
                f"{KV_BACKEND} is '{printable(backend, 40)}', which {asker} "
                "cannot work with on TensorRT-LLM 1.3; unset it"
            )
        if self._problems:
            raise ConfigError(*self._problems)
        return StackPlan(launch, workers, engine_flags, folder)

    def _gpus(self, needed: int) -> list[str]:
        if self._launch.is_fake or self._launch.launcher:
            return []
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        named = [name.strip() for name in (visible or "").split(",") if name.strip()]
        if self._dry_run and not named:
            return [str(number) for number in range(needed)]
        gpus = named
        where = "in CUDA_VISIBLE_DEVICES"
        if not self._dry_run:
            present = re.findall(r"^GPU (\d+):", _run("nvidia-smi", "-L").stdout, re.MULTILINE)
            # A name that is no number is a UUID or a MIG slice.
            usable = [name for name in named if name in present or (present and name[0].isalpha())]
            gpus = present if visible is None else usable
            where = "that nvidia-smi lists" + ("" if visible is None else f" and that are {where}")
        if len(gpus) < needed:
            self._problems.append(
                f"this needs {needed} GPU(s), and there are {len(gpus)} {where}; use fewer "
                "workers or a lower --tp-size, or --engine cpu to try it without a GPU"
            )
        return gpus

    def _http_port(self) -> int:
        host = self._launch.http_host
        # A host that we cannot listen on is reported with the other problems.
        if self._launch.http_port or self._dry_run or why_not_free(0, host):
            return self._launch.http_port or DEFAULT_HTTP_PORT
        return free_port(DEFAULT_HTTP_PORT, host)

    def _base_port(self) -> int:
        if self._launch.base_port or self._dry_run:
            return self._launch.base_port or DEFAULT_BASE_PORT
        count = ports_needed(self._launch)
        for base in range(DEFAULT_BASE_PORT, 32768 - count, _PORTS_PER_CLAIM):
            ports = range(base, base + count)
            is_free = self._launch.http_port not in ports and not any(map(why_not_free, ports))
            if is_free and all(map(_claim, ports[::_PORTS_PER_CLAIM])):
                return base
        return DEFAULT_BASE_PORT

    def _check_etcd(self, endpoints: str) -> None:
        if not asyncio.run(any_reachable("ETCD_ENDPOINTS", endpoints)):
            self._problems.append("etcd cannot be reached; check that it runs, and --etcd")

    def _check_http_port(self, workers: list[WorkerPlan], http_port: int) -> None:
        if any(http_port in worker.ports() for worker in workers):
            self._problems.append(f"port {http_port} is a worker's; choose another --http-port")
        if self._dry_run:
            return
        if reason := why_not_free(http_port, host := self._launch.http_host):
            self._problems.append(
                f"cannot listen on {printable(host, 100)} port {http_port} ({reason}); "
                "choose another --http-port or --http-host"
            )

    def _check_ports(self, workers: list[WorkerPlan]) -> None:
        ports = [port for worker in workers for port in worker.ports()]
        if self._dry_run:
            return
        if busy := [str(port) for port in ports if why_not_free(port)]:
            listed = printable(", ".join(busy), 100)
            self._problems.append(f"port {listed} is busy; free it, or choose another --base-port")

    def _engine_flags(self) -> frozenset[str]:
        launch = self._launch
        as_told = frozenset() if launch.trtllm_version == "1.3" else RECENT_FLAGS
        if self._dry_run or launch.engine == "scripted":
            return as_told
        if launch.engine == "cpu":
            if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
                self._problems.append("--engine cpu needs `pip install 'trtllm-sidecar[cpu]'`")
            return as_told
        if launch.launcher:
            # The engine may be installed only where the launcher takes it.
            if not shutil.which(launch.launcher[0]):
                missing = printable(launch.launcher[0], 100)
                self._problems.append(f"{missing} is not on PATH; correct --launcher")
            return as_told
        if not (program := shutil.which(ENGINE_PROGRAM)):
            self._problems.append(
                f"{ENGINE_PROGRAM} is not on PATH; run this in TensorRT-LLM's image or "
                "environment, or try it without a GPU with --engine cpu"
            )
            return as_told
        engine_flags = as_told if launch.trtllm_version else self._ask_flags(program)
        if not engine_flags:
            self._check_bindings(program)
        return engine_flags

    def _ask_flags(self, program: str) -> frozenset[str]:
        asked = _run(program, "serve", "--help")
        if asked.returncode:
            error_output = printable(asked.stderr.strip()[-300:])
            self._problems.append(
                f"`{ENGINE_PROGRAM} serve --help` failed ({error_output}); repair the "
                "installation, or skip this check with --trtllm-version"
            )
            return RECENT_FLAGS
        if "--grpc-protocol" not in asked.stdout:
            self._problems.append(
                f"this {ENGINE_PROGRAM} has no --grpc-protocol; use TensorRT-LLM 1.3.0rc27 or later"
            )
            return RECENT_FLAGS
        return frozenset(flag for flag in RECENT_FLAGS if flag in asked.stdout)

    def _check_bindings(self, program: str) -> None:
        with open(program, "rb") as script:
            first_line = script.readline(1000).decode(errors="replace")
        # A wrapper hides the engine's Python, and then the engine must speak for itself.
        if not re.match(r"#![^'\"]*python", first_line):
            return
        if _run(*shlex.split(first_line[2:]), "-c", _HAS_BINDINGS).returncode == 3:
            self._problems.append(
                f"the Python of {ENGINE_PROGRAM} lacks the OpenEngine bindings; install them as "
                "docs/reference/versions.md says, or use TensorRT-LLM 1.4"
            )
