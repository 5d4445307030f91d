"""Builds a worker or a relay-only sidecar, and owns its tasks until the shutdown."""

import logging

from sidecar.common import SidecarError, printable, worker_name
from sidecar.common.tasks import run_together, spawn, watch_spawned
from sidecar.dynamo_io.cards import first_token_source
from sidecar.dynamo_io.runtime import Endpoint
from sidecar.worker.config import Config
from sidecar.worker.engine_settings import config_warnings
from sidecar.worker.health.runtime_monitor import (
    open_runtime,
    return_free_memory,
    watch_etcd_connections,
    watch_process,
)
from sidecar.worker.health.shutdown import Shutdown
from sidecar.worker.health.states import EngineHealth, Health, State
from sidecar.worker.membership.report import STATUS_ENDPOINT, answer_the_fleet
from sidecar.worker.metrics import Metrics
from sidecar.worker.probes import Probes
from sidecar.worker.relay_only import RelayOnly
from sidecar.worker.serving import Worker

logger = logging.getLogger(__name__)


class Sidecar:
    def __init__(self, config: Config, kept: dict[str, str]) -> None:
        """`kept` has the variables that outlast a restart."""
        self._config = config
        self._kept = kept
        timeouts = config.engine_freeze_timeout_secs, config.engine_progress_timeout_secs
        engine = EngineHealth(*timeouts, config.engine_min_prefill_rate)
        self._health = Health(None if config.relay_only else engine, _log_change)
        self._shutdown = Shutdown(self._health)
        # Once Dynamo's runtime is open. The probes must answer before that.
        self._service: Worker | RelayOnly | None = None
        self._probes = Probes(config, self._shutdown, lambda: self._service)

    async def run(self) -> int | None:
        """The exit code, or None if a new process is to follow."""
        self._shutdown.handle_signals()
        serving = spawn(self._serve_until_failure())
        await self._shutdown.requested.wait()
        await self._shutdown.run(self._service)
        return None if self._shutdown.restarts else int(serving.done())

    async def _serve_until_failure(self) -> None:
        """Every task's error arrives here."""
        try:
            await run_together(watch_spawned(), self._serve())
        except SidecarError as error:
            logger.error("cannot serve: %s", printable(error, 2000))
        except Exception:
            logger.exception("cannot serve, because of a bug in the sidecar; please report it")
        self._shutdown.request("an error has ended the service")

    async def _serve(self) -> None:
        config = self._config
        shutdown = self._shutdown
        for warning in config_warnings(config):
            logger.warning("%s", warning)
        await self._probes.start()
        if not (runtime := await shutdown.until_requested(open_runtime(config, self._health))):
            return
        endpoint = Endpoint(runtime, config.endpoint_path)
        worker_id = endpoint.worker_id
        logger.info("worker id %s, which is %d in decimal", worker_name(worker_id), worker_id)
        names = "dynamo_namespace", "dynamo_component", "dynamo_endpoint"
        labels = dict(zip(names, endpoint.path.split("."), strict=True))
        role = config.disaggregation_mode
        metrics = Metrics(labels, {"model": config.model_name, "role": role.value})
        endpoint.add_metrics(metrics.render)
        sidecars = Endpoint(runtime, STATUS_ENDPOINT)
        if config.relay_only:
            self._service = RelayOnly(config, endpoint, metrics, shutdown)
        else:
            parts = endpoint, sidecars, await first_token_source(endpoint, role), metrics
            self._service = Worker(config, *parts, shutdown, self._kept)
        await run_together(
            self._service.run(),
            answer_the_fleet(sidecars, self._service.answer),
            watch_process(self._health),
            watch_etcd_connections(endpoint),
            return_free_memory(),
        )


def _log_change(health: Health, is_new_state: bool) -> None:
    if not is_new_state:
        logger.warning("still %s: %s", health.state.value, health.reason)
        return
    level = logging.WARNING if health.state in (State.WITHDRAWN, State.EJECTED) else logging.INFO
    logger.log(level, "now %s: %s", health.state.value, health.reason, extra={"always": True})
