"""`up` starts a whole stack on one host. This file has what it is asked for, worker by worker."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path

from sidecar.common import Role
from sidecar.common.network import ZmqAddress
from sidecar.worker.config import PARSER_SETTINGS as PARSER_SETTINGS
from sidecar.worker.config import Config, ConfigError
from sidecar.worker.config.engine_args import EVENTS, EngineArgs
from sidecar.worker.config.engine_defaults import EngineConfig, EngineNeeds
from sidecar.worker.config.model_length import LONGEST_DEFAULT, fetch_length
from sidecar.worker.config.values import AUTO as AUTO

# gRPC, the sidecar's metrics, its probes and the engine's metrics. KV events and replays follow.
_FIXED_PORTS = 4


@cache
def _length_of(model: str, revision: str | None, *, is_needed: bool) -> int | None:
    try:
        return fetch_length(model, revision)
    except ConfigError:
        if is_needed:
            raise
        return None


@dataclass(frozen=True)
class Launch:
    """A field with the name of one of `up`'s options holds that option."""

    # The sidecar's own reading of the flags and variables that it shares with `up`.
    config: Config
    # Flags that go to every sidecar as they are.
    sidecar_flags: tuple[str, ...]
    roles: tuple[Role, ...]
    role_files: Mapping[Role, EngineArgs]
    role_overrides: Mapping[Role, EngineArgs]
    kv_routing: bool
    tp_size: int | None
    # trtllm, or one of the fake engine's sources.
    engine: str
    trtllm_version: str | None
    launcher: Sequence[str]
    http_host: str
    http_port: int
    base_port: int | None
    migration_limit: int
    ask: str | None
    restart_engines: bool
    dry_run: bool
    # The endpoints of an etcd to join. Without them, discovery is a folder of our own.
    etcd: str | None
    has_frontend: bool
    # The options with which another `up` starts workers like these.
    worker_options: tuple[str, ...]

    @property
    def is_fake(self) -> bool:
        return self.engine != "trtllm"

    @property
    def has_own_toy_model(self) -> bool:
        is_folder = Path(self.config.model_path, "config.json").exists()
        return self.engine == "scripted" and not is_folder

    def _model_length(self) -> int | None:
        if self.has_own_toy_model:
            return LONGEST_DEFAULT
        return _length_of(self.config.model_path, self.config.revision, is_needed=not self.dry_run)

    @property
    def is_disaggregated(self) -> bool:
        return Role.PREFILL in self.roles

    def engine_needs(self, role: Role) -> EngineNeeds:
        return EngineNeeds(
            transceiver_asked_by="--disagg" if self.is_disaggregated else None,
            model_length=self._model_length,
            decodes=role is Role.DECODE,
            kv_routing=self.kv_routing,
            tp_size=self.tp_size,
            remote_ranks=bool(self.launcher),
            engines_on_host=len(self.roles),
            role_file=self.role_files.get(role),
            role_overrides=self.role_overrides.get(role),
        )


@dataclass(frozen=True)
class WorkerPlan:
    name: str
    role: Role
    grpc_port: int
    system_port: int
    probe_port: int
    metrics_port: int
    gpus: tuple[str, ...]
    settings: EngineConfig

    def ports(self) -> Iterator[int]:
        yield from (self.grpc_port, self.system_port, self.probe_port, self.metrics_port)
        for name in ("endpoint", "replay_endpoint") if self.settings.events_asked_by else ():
            if endpoint := self.settings.get(f"{EVENTS}.{name}"):
                try:
                    first = ZmqAddress.parse(str(endpoint)).port
                except ValueError as error:
                    raise ConfigError(f"{EVENTS}.{name}: {error}") from None
                yield from range(first, first + self.settings.gpus) if first else ()


def engine_config(launch: Launch, role: Role, *event_ports: int) -> EngineConfig:
    return EngineConfig(launch.config, launch.engine_needs(role), *event_ports)


def gpus_needed(launch: Launch) -> int:
    return sum(engine_config(launch, role).gpus for role in launch.roles)


def ports_needed(launch: Launch) -> int:
    return len(launch.roles) * _FIXED_PORTS + 2 * gpus_needed(launch)


def lay_out(launch: Launch, base_port: int, gpus: Sequence[str]) -> list[WorkerPlan]:
    if base_port + (needed := ports_needed(launch)) > 65536:
        raise ConfigError(f"{needed} ports from {base_port} pass 65535; use a lower --base-port")
    workers = []
    first = base_port
    free_gpus = iter(gpus)
    for number, role in enumerate(launch.roles):
        name = f"{role}-{launch.roles[:number].count(role)}"
        ranks = engine_config(launch, role).gpus
        events = first + _FIXED_PORTS
        settings = engine_config(launch, role, events, events + ranks)
        own = tuple(islice(free_gpus, ranks))
        workers.append(
            WorkerPlan(name, role, first, first + 1, first + 2, first + 3, own, settings)
        )
        first = events + 2 * ranks
    return workers
