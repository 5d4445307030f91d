"""Gives each worker its name, ports, GPUs and engine settings."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from sidecar.common import Role
from sidecar.common.address import ZmqAddress
from sidecar.tools.up.options import Launch
from sidecar.worker.config import ConfigError
from sidecar.worker.config.engine_args import EVENTS
from sidecar.worker.config.engine_defaults import EngineConfig

# gRPC, the sidecar's metrics, its probes and the engine's metrics. KV events and replays follow.
_FIXED_PORTS = 4


@dataclass(frozen=True)
class Worker:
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


def lay_out(launch: Launch, base_port: int, gpus: Sequence[str]) -> list[Worker]:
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
        workers.append(Worker(name, role, first, first + 1, first + 2, first + 3, own, settings))
        first = events + 2 * ranks
    return workers
