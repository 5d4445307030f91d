"""A sidecar that serves requests: its parts, wired together."""

import asyncio
import logging
import math
import time
from dataclasses import replace
from typing import Any

from sidecar.common import Role, printable, worker_name
from sidecar.common.tasks import run_together
from sidecar.dynamo_io.cards import first_token_source
from sidecar.dynamo_io.offers import runtime_version
from sidecar.dynamo_io.runtime import Endpoint
from sidecar.openengine.call import PING_TIMEOUT_SECS
from sidecar.openengine.control import Control
from sidecar.openengine.pool import Pool
from sidecar.worker.config import Config
from sidecar.worker.config.parser import SETTINGS
from sidecar.worker.engine_settings import (
    EngineSettings,
    config_warnings,
    effective_settings,
    log_settings,
    unmet_settings,
)
from sidecar.worker.health.cordon import Cordon
from sidecar.worker.health.discovery_monitor import DiscoveryMonitor
from sidecar.worker.health.ejection import Ejection
from sidecar.worker.health.engine_monitor import EngineMonitor
from sidecar.worker.health.nats_monitor import NatsMonitor
from sidecar.worker.health.runtime_monitor import watch_stalled_clients
from sidecar.worker.health.shutdown import Drain, Shutdown
from sidecar.worker.health.states import Check, State
from sidecar.worker.health.trials import Trials
from sidecar.worker.kv_events.collector import Collector
from sidecar.worker.membership.absences import Absences
from sidecar.worker.membership.card import wait_for_topology
from sidecar.worker.membership.peers import ListedWorkers, OtherLeg
from sidecar.worker.membership.registration import Registration
from sidecar.worker.membership.report import (
    VERSION,
    Extras,
    Message,
    Report,
    answer_locally,
    new_report,
)
from sidecar.worker.metrics import Metrics
from sidecar.worker.model.files import ModelFiles, prepare_model
from sidecar.worker.requests.handler import Handler
from sidecar.worker.requests.inflight import InFlight
from sidecar.worker.requests.roles import Roles
from sidecar.worker.requests.tracing import NoTracing, Tracer
from sidecar.worker.telemetry.activity import Activity
from sidecar.worker.telemetry.reporters import Reporters

logger = logging.getLogger(__name__)

_GAUGE_SAMPLE_SECS = 0.25


def initial_status(config: Config, worker_id: int | None = None) -> dict[str, Any]:
    """Every key of a worker's /status, as it is before Dynamo's runtime has opened."""
    settings = {
        name: {"value": getattr(config, name), "source": config.sources[name]}
        for name in SETTINGS
        if name != "health_check_payload"  # it holds a prompt
    }
    return {
        "version": VERSION,
        "dynamo_version": runtime_version(),
        # Many JSON readers round the number. Dynamo's metrics have it in hexadecimal.
        "worker_id": worker_id,
        "worker_id_hex": worker_id and worker_name(worker_id),
        "worker_id_decimal": worker_id and str(worker_id),
        "model_context_length": None,
        "template_features": [],
        "warnings": list(config_warnings(config)),
        "engine": None,
        "settings": settings,
        "open_requests": 0,
        "open_engine_calls": 0,
        "tasks": len(asyncio.all_tasks()),
    }


class Worker:
    """Owns the connections to the engine and all that uses them. It runs on the event loop."""

    def __init__(
        self,
        config: Config,
        endpoint: Endpoint,
        sidecars: Endpoint,
        metrics: Metrics,
        shutdown: Shutdown,
        kept: dict[str, str],
    ):
        self._config = config
        self._endpoint = endpoint
        self._metrics = metrics
        self._health = shutdown.health
        self._shutdown = shutdown
        self._model: ModelFiles | None = None
        address = config.grpc_endpoint
        timeout = config.grpc_connect_attempt_timeout_secs
        control = Control(address, timeout)
        self._pool = Pool.to(
            address,
            config.grpc_transport,
            config.grpc_connections,
            timeout,
            # A frozen engine answers no ping either.
            max(PING_TIMEOUT_SECS, config.engine_freeze_timeout_secs),
            pace_reads=config.pace_reads,
        )
        self._inflight = inflight = InFlight(self._pool, control)
        is_leg = config.disaggregation_mode is not Role.AGGREGATED
        self._other_leg = other = OtherLeg(endpoint.runtime, config) if is_leg else None
        role = Roles(config, inflight, metrics, other.decode_workers if other else None)
        self._handler = Handler(inflight, role, metrics, keeps_copies=config.ejection)
        self.describe_requests = self._handler.tracker.describe
        self._activity = Activity(metrics, lambda: inflight.tokens_seen)
        self._collector = Collector(endpoint, control, metrics)
        self._reporters = Reporters(config, endpoint, control, metrics, inflight.open_calls)
        inflight.on_call_start = self._collector.note_prompt
        inflight.on_call_end = self._reporters.count
        self._registration = Registration(
            config, endpoint, self._handler, self._on_new_engine, kept
        )
        self._engine_monitor = EngineMonitor(config, self._health, inflight, effective_settings)
        self._warnings: list[str] = []
        self._wire_absences(sidecars, kept)
        shutdown.drain = Drain(config, self._registration, inflight, self._handler)
        shutdown.closers = {
            "telling the peers": self._absences.tell_news,
            "stopping the reporters": self._reporters.stop,
            "closing the KV event relay": self._collector.close,
            "closing Dynamo's runtime": self._close_runtime,
        }
        if config.exports_spans:
            self._start_tracing()

    def _wire_absences(self, sidecars: Endpoint, kept: dict[str, str]) -> None:
        health = self._health
        registration = self._registration
        handler = self._handler
        peers = ListedWorkers(self._endpoint)
        trials = Trials(registration, handler, peers, self._other_leg, sidecars)
        self._absences = absences = Absences(
            registration, peers, sidecars, lambda: health.state.value, self._report, trials.answers
        )
        self._cordon = Cordon(health, registration, absences, kept)
        name = worker_name(registration.worker_id)
        count = self._metrics.ejections.inc
        self._ejection = Ejection(
            name, health, self._engine_monitor, handler.failures, trials, absences, count
        )

    def _start_tracing(self) -> None:
        try:
            self._handler.tracer = tracer = Tracer(self._config.disaggregation_mode)
        except NoTracing as error:
            self._warnings.append(f"traces have only Dynamo's spans, and none of ours; {error}")
            logger.warning("%s", self._warnings[-1])
        else:
            self._shutdown.closers["sending the last spans"] = tracer.close

    async def run(self) -> None:
        await run_together(
            self._sample_gauges(),
            self._activity.run(),
            self._handler.tracker.watch(self._config.slow_request_secs),
            watch_stalled_clients(self._handler),
            self._absences.run(),
            answer_locally(self._endpoint.worker_id, self.answer),
            self._serve(),
        )

    async def answer(self, message: Message) -> tuple[Report, Extras]:
        refusal = None
        if message.cordon:
            refusal = await self._cordon.cordon(force=message.force)
        elif message.cordon is not None:
            refusal = await self._cordon.uncordon()
        if message.suspect and self._config.ejection:
            self._handler.failures.suspect(message.suspect)
        report = self._report()
        if message.notice:
            self._absences.hear(message.notice, report)
        return report, Extras(refusal, self._absences.notices)

    def awaited(self) -> str | None:
        if not self._registration.listed:
            return "discovery to list this worker"
        other = self._other_leg
        return f"a {other.role.value} worker" if other and not other.is_listed else None

    def _report(self) -> Report:
        status = self.status()
        settings = self._registration.settings
        feed = settings.kv_feed if settings else None
        return new_report(
            self._config,
            self._health.state.value,
            self._health.reason,
            ranks_for_relays=settings.ranks - len(feed.sources) if settings and feed else 0,
            engine_version=status["engine"] and status["engine"]["version"],
            context_length=status["settings"]["context_length"]["value"],
            open_requests=status["open_requests"],
            card_conflict=self._registration.in_conflict,
            warnings=status["warnings"],
            **self._activity.of_requests(),
            **self._activity.of_kv_events(),
        )

    def status(self) -> dict[str, Any]:
        config = self._config
        status = initial_status(config, self._endpoint.worker_id)
        shown = status["settings"]
        warnings = [*status["warnings"], *self._warnings, *self._registration.warnings]
        warnings += self._other_leg.warnings() if self._other_leg else ()
        warnings += filter(None, [self._registration.router_warning])
        if model := self._model:
            warnings += model.warnings
            longest = self._registration.preview.get("architectural_max_context_length")
            status["model_context_length"] = longest
            status["template_features"] = model.template.features if model.template else []
            if model.endpoint_types != config.endpoint_types:
                shown["endpoint_types"] = {"value": model.endpoint_types, "source": "model"}
        if settings := self._engine_monitor.settings or self._registration.settings:
            warnings += unmet_settings(config, settings.engine)
            server = settings.engine.server
            status["engine"] = {
                "name": printable(server.engine_name),
                "version": printable(server.engine_version),
                "instance_id": printable(server.instance_id),
                "model": printable(settings.engine.model_name),
            }
            if config.context_length is None:
                shown["context_length"] = {"value": settings.context_length, "source": "engine"}
        return status | {
            "warnings": warnings,
            "open_requests": self._handler.open_requests,
            "open_engine_calls": len(self._inflight.requests),
        }

    async def _serve(self) -> None:
        health = self._health
        shutdown = self._shutdown
        await shutdown.until_requested(self._prepare())
        if not self._model or not health.passes(Check.START_UP):
            return
        restart = shutdown.request_restart
        discovery = DiscoveryMonitor(health, self._engine_monitor, self._registration, restart)
        # The engine is watched during the drain too, so that one that dies then is noticed.
        watches = [self._engine_monitor.run(), shutdown.until_requested(discovery.run())]
        if self._config.request_plane == "nats":
            nats = NatsMonitor(self._endpoint, health, self._handler, restart)
            watches.append(shutdown.until_requested(nats.run()))
        if self._config.ejection:
            watches.append(shutdown.until_requested(self._ejection.run()))
        if self._other_leg:
            watches.append(self._other_leg.watch(lambda: health.state is State.SERVING))
        await run_together(*watches)

    async def _prepare(self) -> None:
        config = self._config
        self._health.report(Check.START_UP, f"reading the files of the model {config.model_path}")
        self._model = await prepare_model(config)
        self._health.report(Check.START_UP, f"reading the topology in {config.topology_folder}")
        self._registration.prepare(self._model, await wait_for_topology(config))
        role = config.disaggregation_mode
        self._handler.first_tokens = await first_token_source(self._endpoint, role)
        self._health.report(Check.START_UP, None)

    async def _on_new_engine(self, settings: EngineSettings) -> None:
        log_settings(settings)
        assert self._model
        self._handler.settings = replace(settings, vocabulary=self._model.vocabulary)
        self._inflight.last_handoff_at = -math.inf
        await self._collector.collect(settings.kv_feed, settings.engine.server.instance_id)
        await self._reporters.start(settings)

    async def _close_runtime(self) -> None:
        self._endpoint.runtime.shutdown()
        if serving := self._registration.serving:
            await asyncio.wait([serving])

    async def _sample_gauges(self) -> None:
        """On the event loop, since a scrape runs on another thread."""
        metrics = self._metrics
        states = {state: metrics.state.labels(state.value) for state in State}
        while True:
            for state, gauge in states.items():
                gauge.set(state is self._health.state)
            metrics.card_conflict.set(self._registration.in_conflict)
            metrics.open_requests.set(self._handler.open_requests)
            metrics.pool_calls.set(sum(self._pool.loads))
            metrics.pool_busiest.set(max(self._pool.loads))
            due = time.monotonic() + _GAUGE_SAMPLE_SECS
            await asyncio.sleep(_GAUGE_SAMPLE_SECS)
            metrics.loop_lag.observe(max(0.0, time.monotonic() - due))
