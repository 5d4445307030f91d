"""The files and commands of a whole stack. A real run and a dry run share them."""

import importlib.util
import os
import shlex
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

import yaml

from sidecar.common import Role
from sidecar.common.network import Address
from sidecar.dynamo_io.servers import ON_LOOPBACK, broker_variables
from sidecar.tools.up import Launch, WorkerPlan
from sidecar.worker.config import Config, flag_of
from sidecar.worker.config.engine_args import EVENTS

ENGINE_PROGRAM = "trtllm-serve"
KV_BACKEND = "TLLM_KV_CACHE_MANAGER_V2_BACKEND"
LOAD_FLAG = "--openengine-enable-load-metrics"
METRICS_FLAG = "--openengine-metrics-port"
# An engine may have either. One with neither is taken for TensorRT-LLM 1.3.
RECENT_FLAGS = frozenset({LOAD_FLAG, METRICS_FLAG})
# The manifests give their frontends the same.
FRONTEND_VARIABLES = {
    # A long prompt then costs the sidecar less.
    "DYN_TOKEN_IDS_AS_BYTES": "1",
    "DYN_ENABLE_ANTHROPIC_API": "1",
    # A stream's status waits this long for its first chunk, so that a worker's refusal is a 400.
    "DYN_HTTP_PRE_COMMIT_ERROR_PEEK_MS": "4000",
    # The frontend sends nothing of a tool call until it is whole, and proxies would hang up.
    "DYN_HTTP_SSE_KEEP_ALIVE_INTERVAL_MS": "10000",
    # Any client could otherwise set busy thresholds.
    "DYN_DISABLE_FRONTEND_ADMIN_API": "1",
}
_OURSELVES = (sys.executable, "-m", "sidecar")
_AFFINITY = "attention_dp_config.kv_cache_routing_conversation_affinity"
_LOOPBACK = "127.0.0.1"
# Stands for the folder that the script makes. No argument can hold a NUL.
FOLDER = Path("\0")


class Stage(IntEnum):
    """The order of stopping. Each needs the later ones while it finishes its requests."""

    PREFILL_SIDECAR = 1
    SIDECAR = 2
    FRONTEND = 3
    ENGINE = 4


@dataclass(frozen=True)
class Command:
    name: str
    stage: Stage
    arguments: tuple[str, ...]
    variables: Mapping[str, str]


def loopback_variables(state_folder: Path) -> dict[str, str]:
    """What keeps a Dynamo stack on this host, with no etcd or NATS."""
    return {
        **ON_LOOPBACK,
        "DYN_DISCOVERY_BACKEND": "file",
        "DYN_FILE_KV": str(state_folder),
        "DYN_REQUEST_PLANE": "tcp",
        "DYN_EVENT_PLANE": "zmq",
    }


def _flags(named: Mapping[str, object]) -> Iterator[str]:
    for flag, value in named.items():
        if value is True:
            yield flag
        elif value:
            yield f"{flag}={value}"


def _switch(config: Config, name: str) -> object:
    """One that a flag has turned off is spelled out, since its variable would turn it on."""
    return getattr(config, name) or (config.is_given(name) and "false")


def _mpi_switches(worker: WorkerPlan) -> Iterator[str]:
    """The engine spawns its ranks with MPI, which refuses root, and fails inside a pod."""
    if os.geteuid() == 0:
        yield from ("PRTE_ALLOW_RUN_AS_ROOT", "PRTE_ALLOW_RUN_AS_ROOT_CONFIRM")
    if len(worker.gpus) == 1 and "KUBERNETES_SERVICE_HOST" in os.environ:
        yield "TLLM_WORKER_USE_SINGLE_PROCESS"


@dataclass(frozen=True)
class StackPlan:
    launch: Launch
    workers: list[WorkerPlan]
    # Those of RECENT_FLAGS that the engine has.
    engine_flags: frozenset[str]
    folder: Path

    @property
    def url(self) -> str:
        host = self.launch.http_host
        reachable = {"0.0.0.0": _LOOPBACK, "::": "::1"}.get(host, host)
        return f"http://{Address(reachable, self.launch.http_port)}"

    def files(self) -> dict[Path, str]:
        return {
            self._config_file(worker): yaml.safe_dump(worker.settings.args.values, sort_keys=False)
            for worker in self.workers
        }

    def preparations(self) -> list[tuple[str, ...]]:
        """Commands to run to their end first."""
        toy = (*_OURSELVES, "fake-engine", "--write-toy-model", self.model_path)
        return [toy] if self.launch.has_own_toy_model else []

    def commands(self) -> list[Command]:
        engines = map(self._fake_engine if self.launch.is_fake else self._engine, self.workers)
        frontends = [self._frontend()] if self.launch.has_frontend else []
        return [*frontends, *engines, *map(self._sidecar, self.workers)]

    def dynamo_variables(self) -> dict[str, str]:
        """How the frontend and the sidecars find and reach each other."""
        if not self.launch.etcd:
            broker = broker_variables(*self._broker_addresses)
            return loopback_variables(self.folder / "discovery") | broker
        # Their addresses and planes must suit the rest of the fleet, so the user's own apply.
        return {"DYN_DISCOVERY_BACKEND": "etcd", "ETCD_ENDPOINTS": self.launch.etcd}

    def unset_variables(self) -> list[str]:
        """Dynamo waits for a NATS server that is named, even when no plane uses it."""
        return [] if self.launch.etcd and self.launch.config.planes.use_nats else ["NATS_SERVER"]

    @property
    def _broker_addresses(self) -> list[str]:
        """Abstract Unix sockets. No other stack on this host has our first port."""
        return [f"ipc://@trtllm-up-{self.workers[0].grpc_port}-{side}" for side in ("in", "out")]

    @property
    def model_path(self) -> str:
        own = self.launch.has_own_toy_model
        return str(self.folder / "toy") if own else self.launch.config.model_path

    def _config_file(self, worker: WorkerPlan) -> Path:
        return self.folder / f"{worker.name}.yaml"

    def _serves_metrics(self, worker: WorkerPlan) -> bool:
        return (
            METRICS_FLAG in self.engine_flags and worker.settings.get("return_perf_metrics") is True
        )

    def _reports_load(self, worker: WorkerPlan) -> bool:
        wanted = worker.settings.events_asked_by or self.launch.config.publish_metrics
        return LOAD_FLAG in self.engine_flags and bool(wanted)

    def _frontend(self) -> Command:
        launch = self.launch
        flags = {
            "--http-host": launch.http_host,
            "--http-port": launch.http_port,
            "--router-mode": "kv" if launch.kv_routing else "round-robin",
            "--migration-limit": launch.migration_limit,
            "--event-broker": not launch.etcd and ",".join(self._broker_addresses),
        }
        arguments = (sys.executable, "-m", "sidecar.tools.up.frontend", *_flags(flags))
        variables = {**self.dynamo_variables(), "DYN_SYSTEM_PORT": "-1"}
        variables |= {
            name: os.environ.get(name, value) for name, value in FRONTEND_VARIABLES.items()
        }
        return Command("frontend", Stage.FRONTEND, arguments, variables)

    def _engine(self, worker: WorkerPlan) -> Command:
        settings = worker.settings
        flags = {
            "--grpc": True,
            "--grpc-protocol": "openengine",
            "--host": _LOOPBACK,
            "--port": worker.grpc_port,
            "--max_seq_len": settings.get("max_seq_len"),
            "--served_model_name": self.launch.config.model_name,
            "--tp_size": settings.get("tensor_parallel_size"),
            "--config": self._config_file(worker),
            LOAD_FLAG: self._reports_load(worker),
            METRICS_FLAG: self._serves_metrics(worker) and worker.metrics_port,
        }
        variables = {"CUDA_VISIBLE_DEVICES": ",".join(worker.gpus)} if worker.gpus else {}
        variables |= {name: "1" for name in _mpi_switches(worker) if name not in os.environ}
        if settings.events_asked_by and not self.engine_flags:
            variables[KV_BACKEND] = "python"
        arguments = (*self.launch.launcher, ENGINE_PROGRAM, self.model_path, *_flags(flags))
        return Command(f"{worker.name} engine", Stage.ENGINE, arguments, variables)

    def _fake_engine(self, worker: WorkerPlan) -> Command:
        get = worker.settings.get
        events = worker.settings.events_asked_by
        backend = get("guided_decoding_backend")
        # The cpu source enforces a constraint, which takes the library.
        has_library = backend == "xgrammar" and importlib.util.find_spec("xgrammar")
        guides = self.launch.engine == "scripted" or has_library
        flags = {
            "--source": self.launch.engine,
            "--generation": "1.4" if self.engine_flags else "1.3",
            "--model": self.model_path,
            "--port": worker.grpc_port,
            "--max-seq-len": get("max_seq_len"),
            "--served-model-name": self.launch.config.model_name,
            "--dp-size": get("enable_attention_dp") and get("tensor_parallel_size"),
            "--tokens-per-block": get("kv_cache_config.tokens_per_block"),
            "--max-num-tokens": get("max_num_tokens"),
            "--chunked-prefill": get("enable_chunked_prefill") is True,
            "--stream-interval": get("stream_interval"),
            "--guided-backend": guides and backend,
            "--draft-tokens": get("speculative_config.max_draft_len"),
            "--enable-penalty": get("speculative_config.enable_penalty") is True,
            "--conversation-affinity": get(_AFFINITY) is True and bool(self.engine_flags),
            "--transceiver": get("cache_transceiver_config.backend") and "python",
            "--kv-events-endpoint": events and get(f"{EVENTS}.endpoint"),
            "--kv-replay-endpoint": events and get(f"{EVENTS}.replay_endpoint"),
            "--load-metrics": self._reports_load(worker),
            "--metrics-port": self._serves_metrics(worker) and worker.metrics_port,
            "--iteration-stats": get("enable_iter_perf_stats") is True,
        }
        arguments = (*_OURSELVES, "fake-engine", *_flags(flags))
        variables = {"TRANSFORMERS_VERBOSITY": "error"}
        return Command(f"{worker.name} engine", Stage.ENGINE, arguments, variables)

    def _sidecar(self, worker: WorkerPlan) -> Command:
        launch = self.launch
        config = self.launch.config
        metrics_url = f"http://{_LOOPBACK}:{worker.metrics_port}/prometheus/metrics"
        flags = {
            "--grpc-endpoint": f"{_LOOPBACK}:{worker.grpc_port}",
            "--model-path": self.model_path,
            "--served-model-name": config.model_name,
            # Without it, the sidecar can take a shorter one from the peers that it joins.
            "--context-length": not worker.settings.has_default_length
            and worker.settings.get("max_seq_len"),
            "--disaggregation-mode": worker.role,
            "--extra-engine-args": self._config_file(worker),
            "--probe-port": worker.probe_port,
            "--probe-host": launch.etcd and _LOOPBACK,
            "--publish-kv-events": launch.kv_routing or _switch(config, "publish_kv_events"),
            "--publish-metrics": _switch(config, "publish_metrics"),
            "--engine-metrics-url": config.publish_metrics and metrics_url,
        }
        # Unless the user says otherwise. A prefill's engine outlives the decode's drain.
        # A download may take hours, and we see it ourselves when an engine dies.
        fitting = {
            "drain_grace_secs": 1,
            "prefill_drain_secs": 0,
            "grpc_startup_deadline_secs": 86400,
        }
        for name, value in fitting.items():
            if not config.is_given(name):
                flags[flag_of(name)] = str(value)
        variables = {
            **self.dynamo_variables(),
            "DYN_SYSTEM_PORT": str(worker.system_port),
        }
        if config.override_engine_args:
            # The file has them already.
            variables["DYN_TRTLLM_OVERRIDE_ENGINE_ARGS"] = ""
        arguments = (*_OURSELVES, *_flags(flags), *launch.sidecar_flags)
        stage = Stage.PREFILL_SIDECAR if worker.role is Role.PREFILL else Stage.SIDECAR
        return Command(f"{worker.name} sidecar", stage, arguments, variables)


def _word(text: str) -> str:
    return '"$STATE"'.join(part and shlex.quote(part) for part in text.split(str(FOLDER))) or "''"


def _words(texts: Iterable[str]) -> str:
    return " ".join(map(_word, texts))


def script_lines(plan: StackPlan) -> Iterator[str]:
    """For --dry-run."""
    yield "#!/usr/bin/env bash"
    yield from (f"unset {name}" for name in plan.unset_variables())
    yield "STATE=$(mktemp -d)"
    yield """trap 'kill $(jobs -p); wait; rm -r "$STATE"' EXIT"""
    for path, text in plan.files().items():
        yield f"\nprintf %s {shlex.quote(text)} > {_word(str(path))}"
    yield from map(_words, plan.preparations())
    for command in plan.commands():
        variables = " ".join(f"{name}={_word(value)}" for name, value in command.variables.items())
        yield f"\n# {command.name}"
        yield " \\\n  ".join(filter(None, (variables, _words(command.arguments)))) + " &"
    yield "\nwait -n"
