"""What `up` is asked to start, and what that needs of an engine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sidecar.common import Role
from sidecar.worker.config import Config
from sidecar.worker.config.engine_args import EngineArgs
from sidecar.worker.config.engine_defaults import EngineNeeds
from sidecar.worker.config.parser import PARSER_SETTINGS
from sidecar.worker.config.values import AUTO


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
    # The endpoints of an etcd to join. Without them, discovery is a folder of our own.
    etcd: str | None
    has_frontend: bool
    # The options with which another `up` starts workers like these.
    worker_options: tuple[str, ...]

    @property
    def is_fake(self) -> bool:
        return self.engine != "trtllm"

    @property
    def parsers_to_find(self) -> list[str]:
        return [name for name in PARSER_SETTINGS if getattr(self.config, name) == AUTO]

    @property
    def is_disaggregated(self) -> bool:
        return Role.PREFILL in self.roles

    def engine_needs(self, role: Role) -> EngineNeeds:
        return EngineNeeds(
            transceiver_asked_by="--disagg" if self.is_disaggregated else None,
            kv_routing=self.kv_routing,
            tp_size=self.tp_size,
            remote_ranks=bool(self.launcher),
            engines_on_host=len(self.roles),
            role_file=self.role_files.get(role),
            role_overrides=self.role_overrides.get(role),
        )
