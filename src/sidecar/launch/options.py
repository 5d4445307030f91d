"""What `up` is asked to start."""

from dataclasses import dataclass

from sidecar.config import Config
from sidecar.errors import SidecarError
from sidecar.role import Role


class LaunchError(SidecarError):
    """Each argument is one problem, with its remedy."""


@dataclass(frozen=True)
class Launch:
    # The sidecar's own reading of the flags and variables that it shares with `up`.
    config: Config
    # Flags that go to every sidecar as they are.
    sidecar_flags: tuple[str, ...]
    roles: tuple[Role, ...]
    kv_routing: bool
    tp_size: int | None
    # trtllm, or one of the fake engine's sources.
    engine: str
    trtllm_version: str | None
    launcher: tuple[str, ...]
    http_host: str
    http_port: int
    base_port: int | None
    migration_limit: int
    question: str | None

    @property
    def is_fake(self) -> bool:
        return self.engine != "trtllm"

    @property
    def is_disaggregated(self) -> bool:
        return Role.PREFILL in self.roles
