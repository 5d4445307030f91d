"""What a sidecar tells `trtllm-sidecar status`, and the Dynamo endpoint on which it does so."""

import logging
import socket
from collections.abc import AsyncIterator, Callable
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from typing import Any

from sidecar.config import Config
from sidecar.dynamo_io.errors import DynamoError
from sidecar.dynamo_io.runtime import Endpoint, Runtime

logger = logging.getLogger(__name__)

# The same for every fleet, since Dynamo has no call that lists namespaces.
STATUS_ENDPOINT = "trtllm-sidecar.fleet.status"


@dataclass(frozen=True)
class Report:
    """None is for what is not known. Sidecars of several releases answer one `status`, so a new
    field needs a default."""

    state: str
    reason: str
    model: str | None = None
    endpoint: str | None = None
    role: str | None = None
    host: str | None = None
    probe_port: int | None = None
    sidecar_version: str | None = None
    engine_version: str | None = None
    context_length: int | None = None
    open_requests: int | None = None
    tokens_per_second: float | None = None
    kv_usage: float | None = None
    cache_hit_rate: float | None = None
    kv_event_ranks: int | None = None
    kv_event_ranks_down: int | None = None
    kv_event_losses: int | None = None
    # A leader that leaves ranks to relay-only sidecars says how many, and they name their leader.
    ranks_for_relays: int = 0
    leader_id_hex: str | None = None
    card_conflict: bool = False
    warnings: list[str] = field(default_factory=list)


async def serve_reports(runtime: Runtime, config: Config, describe: Callable[[], Report]) -> None:
    """Runs as long as the runtime, whatever the worker's state."""

    async def answer(request: object) -> AsyncIterator[dict[str, Any]]:
        yield asdict(describe()) | {
            "model": config.model_name,
            "endpoint": config.endpoint_path,
            "role": "relay" if config.relay_only else config.disaggregation_mode.value,
            "host": socket.gethostname(),
            "probe_port": config.probe_port,
            "sidecar_version": version("trtllm-sidecar"),
        }

    try:
        await Endpoint(runtime, STATUS_ENDPOINT).serve(answer, graceful_shutdown=False)
    except DynamoError as error:
        logger.warning("`trtllm-sidecar status` will show only this worker's card: %s", error)
