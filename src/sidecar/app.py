"""Starts, runs and shuts down a worker or a relay-only sidecar."""

import asyncio
import logging

from sidecar.common.text import worker_name
from sidecar.config import Config
from sidecar.lifecycle.health import Change, EngineHealth, Health, State, Timeouts
from sidecar.lifecycle.monitor import run_together
from sidecar.lifecycle.probes import Probes
from sidecar.lifecycle.relay_only import RelayOnly
from sidecar.lifecycle.report import serve_reports
from sidecar.lifecycle.runtime import open_runtime, watch_descriptors, watch_runtime
from sidecar.lifecycle.shutdown import Shutdown
from sidecar.lifecycle.worker import Worker, initial_status

logger = logging.getLogger(__name__)


async def run(config: Config) -> dict[str, str] | None:
    """If a new process is to follow, returns the further variables that it needs."""
    health = Health(_engine_health(config), _log_change)
    shutdown = Shutdown(health)
    shutdown.handle_signals()
    probes = Probes(config, health, shutdown.request_and_wait)
    if not config.relay_only:
        probes.details = lambda: initial_status(config)
    await probes.start()
    dynamo = await shutdown.until_requested(open_runtime(config, health))
    if dynamo is None:
        await shutdown.run(None, {})
        return None

    service = (RelayOnly if config.relay_only else Worker)(config, dynamo, health, shutdown)
    probes.details = service.status
    if isinstance(service, Worker):
        probes.requests = service.describe_requests
    worker_id = dynamo.endpoint.connection_id()
    logger.info("worker id %s, which is %d in decimal", worker_name(worker_id), worker_id)
    reports = serve_reports(dynamo.runtime, config, health, service.report)
    serving = asyncio.create_task(
        run_together(service.run(), reports, watch_runtime(health), watch_descriptors(health))
    )
    serving.add_done_callback(lambda _: shutdown.request("an error has ended the service"))
    await shutdown.requested.wait()
    await shutdown.run(service.drain, service.closers)
    if serving.done():
        serving.result()
    return service.variables_for_restart() if shutdown.restarts else None


def _engine_health(config: Config) -> EngineHealth | None:
    if config.relay_only:
        return None
    timeouts = Timeouts(
        config.engine_freeze_timeout_secs,
        config.engine_progress_timeout_secs,
        config.engine_min_prefill_rate,
    )
    return EngineHealth(timeouts)


def _log_change(health: Health, change: Change) -> None:
    if change is Change.REASON:
        logger.warning("still %s: %s", health.state.value, health.reason)
        return
    level = logging.WARNING if health.state is State.WITHDRAWN else logging.INFO
    logger.log(level, "now %s: %s", health.state.value, health.reason, extra={"always": True})
