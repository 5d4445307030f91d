"""Starts, runs and shuts down a worker or a relay-only sidecar."""

import logging

from sidecar.common import SidecarError, printable, worker_name
from sidecar.common.tasks import run_together, spawn, watch_spawned
from sidecar.dynamo_io.runtime import Endpoint
from sidecar.worker.config import Config
from sidecar.worker.engine_settings import config_warnings
from sidecar.worker.health.engine_health import EngineHealth
from sidecar.worker.health.runtime_monitor import (
    open_runtime,
    return_free_memory,
    watch_descriptors,
    watch_etcd_connections,
    watch_runtime,
)
from sidecar.worker.health.shutdown import Shutdown
from sidecar.worker.health.states import Health, State
from sidecar.worker.membership.report import STATUS_ENDPOINT, answer_the_fleet
from sidecar.worker.metrics import Metrics
from sidecar.worker.probes import Probes
from sidecar.worker.relay_only import RelayOnly
from sidecar.worker.worker import Worker, initial_status

logger = logging.getLogger(__name__)


async def run(config: Config, kept: dict[str, str]) -> int | None:
    """The exit code, or None if a new process is to follow. That one is given `kept`, the variables
    that outlast a restart."""
    timeouts = config.engine_freeze_timeout_secs, config.engine_progress_timeout_secs
    engine = EngineHealth(*timeouts, config.engine_min_prefill_rate)
    health = Health(None if config.relay_only else engine, _log_change)
    shutdown = Shutdown(health)
    shutdown.handle_signals()
    serving = spawn(_serve_until_failure(config, health, shutdown, kept))
    await shutdown.requested.wait()
    await shutdown.run()
    return None if shutdown.restarts else int(serving.done())


async def _serve_until_failure(
    config: Config, health: Health, shutdown: Shutdown, kept: dict[str, str]
) -> None:
    """Every task's error arrives here."""
    try:
        await run_together(watch_spawned(), _serve(config, health, shutdown, kept))
    except SidecarError as error:
        logger.error("cannot serve: %s", printable(error, 2000))
    except Exception:
        logger.exception("cannot serve, because of a bug in the sidecar; please report it")
    shutdown.request("an error has ended the service")


async def _serve(config: Config, health: Health, shutdown: Shutdown, kept: dict[str, str]) -> None:
    for warning in config_warnings(config):
        logger.warning("%s", warning)
    probes = Probes(config, health, shutdown.request_and_wait)
    if not config.relay_only:
        probes.details = lambda: initial_status(config)
    await probes.start()
    if not (runtime := await shutdown.until_requested(open_runtime(config, health))):
        return
    endpoint = Endpoint(runtime, config.endpoint_path)
    worker_id = endpoint.worker_id
    logger.info("worker id %s, which is %d in decimal", worker_name(worker_id), worker_id)
    names = "dynamo_namespace", "dynamo_component", "dynamo_endpoint"
    labels = dict(zip(names, endpoint.path.split("."), strict=True))
    role = config.disaggregation_mode.value
    metrics = Metrics(labels, {"model": config.model_name, "role": role})
    endpoint.add_metrics(metrics.render)
    sidecars = Endpoint(runtime, STATUS_ENDPOINT)
    service: RelayOnly | Worker
    if config.relay_only:
        service = RelayOnly(config, endpoint, metrics, shutdown)
    else:
        service = Worker(config, endpoint, sidecars, metrics, shutdown, kept)
        probes.details = service.status
        probes.awaited = service.awaited
        probes.requests = service.describe_requests
    await run_together(
        service.run(),
        answer_the_fleet(sidecars, service.answer),
        watch_runtime(health),
        watch_descriptors(health),
        watch_etcd_connections(endpoint),
        return_free_memory(),
    )


def _log_change(health: Health, is_new_state: bool) -> None:
    if not is_new_state:
        logger.warning("still %s: %s", health.state.value, health.reason)
        return
    level = logging.WARNING if health.state in (State.WITHDRAWN, State.EJECTED) else logging.INFO
    logger.log(level, "now %s: %s", health.state.value, health.reason, extra={"always": True})
