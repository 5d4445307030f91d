"""Starts, runs and shuts down a worker or a relay-only sidecar."""

import logging
import socket
from importlib.metadata import version

from sidecar.app.probes import Probes
from sidecar.app.relay_only import RelayOnly
from sidecar.app.settings import runtime_warnings
from sidecar.app.worker import Worker, initial_status
from sidecar.common.errors import SidecarError
from sidecar.common.tasks import run_together, spawn, watch_spawned
from sidecar.common.text import printable, worker_name
from sidecar.config import Config
from sidecar.dynamo_io.runtime import Endpoint
from sidecar.lifecycle.health import Change, EngineHealth, Health, State, Timeouts
from sidecar.lifecycle.runtime_monitor import open_runtime, watch_descriptors, watch_runtime
from sidecar.lifecycle.shutdown import Shutdown
from sidecar.membership.report import RELAY_ROLE, Report, serve_reports
from sidecar.telemetry.metrics import Metrics

logger = logging.getLogger(__name__)


class Sidecar:
    """The owner of every task. When one fails, it says why, drains, and ends the process."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._health = Health(_engine_health(config), _log_change)
        self._shutdown = Shutdown(self._health)
        self._probes = Probes(config, self._health, self._shutdown.request_and_wait)
        self._service: Worker | RelayOnly | None = None
        self.failed = False

    async def run(self) -> dict[str, str] | None:
        """If a new process is to follow, returns the further variables that it needs."""
        shutdown = self._shutdown
        shutdown.handle_signals()
        self._task = spawn(self._serve_or_fail())
        await shutdown.requested.wait()
        if not (service := self._service):
            await shutdown.run(None, {})
            return None
        await shutdown.run(service.drain, service.closers)
        return service.variables_for_restart() if shutdown.restarts else None

    async def _serve_or_fail(self) -> None:
        try:
            await run_together(watch_spawned(), self._serve())
        except SidecarError as error:
            logger.error("cannot serve: %s", printable(error, 2000))
        except Exception:
            logger.exception("cannot serve, because of a bug in the sidecar; please report it")
        self.failed = True
        self._shutdown.request("an error has ended the service")

    async def _serve(self) -> None:
        config = self._config
        health = self._health
        for warning in runtime_warnings(config):
            logger.warning("%s", warning)
        if not config.relay_only:
            self._probes.details = lambda: initial_status(config)
        await self._probes.start()
        if not (runtime := await self._shutdown.until_requested(open_runtime(config, health))):
            return
        endpoint = Endpoint(runtime, config.endpoint_path)
        names = "dynamo_namespace", "dynamo_component", "dynamo_endpoint"
        labels = dict(zip(names, endpoint.path.split("."), strict=True))
        role = config.disaggregation_mode.value
        metrics = Metrics(labels, {"model": config.model_name, "role": role})
        endpoint.add_metrics(metrics.render)
        kind = RelayOnly if config.relay_only else Worker
        self._service = service = kind(config, endpoint, metrics, health, self._shutdown)
        self._probes.details = service.status
        if isinstance(service, Worker):
            self._probes.requests = service.describe_requests
        worker_id = endpoint.worker_id
        logger.info("worker id %s, which is %d in decimal", worker_name(worker_id), worker_id)

        def report() -> Report:
            return Report(
                health.state.value,
                health.reason,
                model=config.model_name,
                endpoint=endpoint.path,
                role=RELAY_ROLE if config.relay_only else role,
                host=socket.gethostname(),
                probe_port=config.probe_port,
                sidecar_version=version("trtllm-sidecar"),
                **service.report(),
            )

        reports = serve_reports(runtime, report)
        await run_together(service.run(), reports, watch_runtime(health), watch_descriptors(health))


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
