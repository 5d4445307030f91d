"""The life story that a worker and a relay-only sidecar share: start, serve, shut down."""

import asyncio
import logging

from sidecar.config import Config
from sidecar.lifecycle.health import EngineHealth, Health, State, Timeouts
from sidecar.lifecycle.probes import Probes
from sidecar.lifecycle.relay_only import RelayOnly
from sidecar.lifecycle.runtime import open_runtime
from sidecar.lifecycle.shutdown import Shutdown
from sidecar.lifecycle.worker import Worker

logger = logging.getLogger(__name__)


async def run(config: Config) -> None:
    health = Health(_engine_health(config), _log_state)
    shutdown = Shutdown(health)
    shutdown.handle_signals()
    dynamo = open_runtime(config)
    service = (RelayOnly if config.relay_only else Worker)(config, dynamo, health)
    probes = Probes(config, health, shutdown.request_and_wait)
    probes.details = service.status
    await probes.start()

    # It keeps running during the drain, so that an engine that dies then is still noticed.
    serving = asyncio.create_task(service.run())
    serving.add_done_callback(lambda _: shutdown.requested.set())
    await shutdown.requested.wait()
    await shutdown.run(service.drain, service.closers)
    if serving.done():
        serving.result()


def _engine_health(config: Config) -> EngineHealth | None:
    if config.relay_only:
        return None
    timeouts = Timeouts(
        config.engine_freeze_timeout_secs,
        config.engine_progress_timeout_secs,
        config.engine_min_prefill_rate,
    )
    return EngineHealth(timeouts)


def _log_state(health: Health) -> None:
    level = logging.WARNING if health.state is State.WITHDRAWN else logging.INFO
    logger.log(level, "now %s: %s", health.state.value, health.reason, extra={"always": True})
