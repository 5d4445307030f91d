"""A sidecar that serves requests: its parts, wired together."""

import asyncio
import json
import logging
import math
import time
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version
from typing import Any

from sidecar.common.role import Role
from sidecar.common.text import printable, worker_name
from sidecar.common.vocabulary import Vocabulary
from sidecar.config import Config
from sidecar.config.parser import SETTINGS
from sidecar.kv_events.collector import Collector
from sidecar.lifecycle.card import worker_type
from sidecar.lifecycle.health import Check, Health, State
from sidecar.lifecycle.model_files import ModelFiles, prepare_model
from sidecar.lifecycle.monitor import DiscoveryMonitor, EngineMonitor, run_together
from sidecar.lifecycle.nats_monitor import NatsMonitor
from sidecar.lifecycle.peers import WorkersOfType
from sidecar.lifecycle.registration import TAINTS_VARIABLE, Registration
from sidecar.lifecycle.runtime import Dynamo, runtime_warning
from sidecar.lifecycle.send_queues import SendQueues
from sidecar.lifecycle.shutdown import Drain, Shutdown, Step
from sidecar.lifecycle.startup import log_settings, unmet_settings, wait_for_topology
from sidecar.openengine.call import PING_TIMEOUT_SECS
from sidecar.openengine.control import Control
from sidecar.openengine.pool import Pool
from sidecar.openengine.settings import EngineSettings
from sidecar.serving.handler import Handler
from sidecar.serving.inflight import MAX_STALLED_CLIENTS, InFlight
from sidecar.serving.roles import role_handler
from sidecar.telemetry.activity import Activity
from sidecar.telemetry.reporters import Reporters

logger = logging.getLogger(__name__)

_GAUGE_SAMPLE_SECS = 0.25
_STALL_CHECK_SECS = 0.5
_OTHER_LEG = {Role.PREFILL: Role.DECODE, Role.DECODE: Role.PREFILL}
# The two legs are often started together, and one is always first.
_OTHER_LEG_WAIT_SECS = 5


def id_forms(worker_id: int | None) -> dict[str, object]:
    """Many JSON readers round the number. Dynamo's metrics have it in hexadecimal, and its logs
    in decimal."""
    return {
        "worker_id": worker_id,
        "worker_id_hex": worker_id and worker_name(worker_id),
        "worker_id_decimal": worker_id and str(worker_id),
    }


def initial_status(config: Config) -> dict[str, Any]:
    """Every key of a worker's /status, as it is before Dynamo's runtime has opened."""
    settings = {
        name: {"value": getattr(config, name), "source": config.sources[name]}
        for name in SETTINGS
        if name != "health_check_payload"  # it holds a prompt
    }
    return {
        "version": version("trtllm-sidecar"),
        **id_forms(None),
        "model_context_length": None,
        "warnings": [],
        "engine": None,
        "settings": settings,
        "open_requests": 0,
        "open_engine_calls": 0,
        "tasks": len(asyncio.all_tasks()),
    }


class Worker:
    """Owns the connections to the engine and all that uses them. It runs on the event loop."""

    def __init__(self, config: Config, dynamo: Dynamo, health: Health, shutdown: Shutdown) -> None:
        self._config = config
        self._dynamo = dynamo
        self._health = health
        self._shutdown = shutdown
        self._model: ModelFiles | None = None
        self._vocabulary = Vocabulary()
        self._missing_leg_warning: str | None = None
        self._runtime_warning = runtime_warning(config, version("ai-dynamo-runtime"))
        if self._runtime_warning:
            logger.warning("%s", self._runtime_warning)
        endpoint = dynamo.endpoint
        metrics = dynamo.metrics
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
        self._other_leg: WorkersOfType | None = None
        if other_role := _OTHER_LEG.get(config.disaggregation_mode):
            others = dynamo.runtime.endpoint(config.usual_path(other_role))
            self._other_leg = WorkersOfType(others, config, other_role)
        role = role_handler(config, inflight, metrics, self._decode_thinks_first)
        self._handler = Handler(inflight, role, metrics)
        self.describe_requests = self._handler.tracker.describe
        self._activity = Activity(metrics, lambda: inflight.tokens_seen)
        self._collector = Collector(endpoint, control, metrics)
        self._reporters = Reporters(config, endpoint, control, metrics, inflight.open_calls)
        inflight.on_call_start = self._collector.note_prompt
        inflight.on_call_end = self._reporters.count
        self._registration = Registration(config, dynamo, self._handler, self._on_new_engine)
        self._engine_monitor = EngineMonitor(config, health, control, self._pool, inflight)
        self.drain: Drain | None = Drain(config, self._registration, inflight, self._handler)
        self.closers: dict[str, Step] = {
            "stopping the reporters": self._reporters.stop,
            "closing the KV event relay": self._collector.close,
            "closing Dynamo's runtime": self._close_runtime,
        }

    async def run(self) -> None:
        await run_together(
            self._sample_gauges(),
            self._activity.run(),
            self._handler.tracker.watch(self._config.slow_request_secs),
            self._bound_stalled_clients(),
            self._serve(),
        )

    def report(self) -> dict[str, Any]:
        """A worker's own fields of its Report."""
        status = self.status()
        settings = self._registration.settings
        feed = settings.kv_feed if settings else None
        return {
            "ranks_for_relays": settings.ranks - len(feed.sources) if settings and feed else 0,
            "engine_version": status["engine"] and status["engine"]["version"],
            "context_length": status["settings"]["context_length"]["value"],
            "open_requests": status["open_requests"],
            "card_conflict": self._registration.in_conflict,
            "warnings": status["warnings"],
            **self._activity.of_requests(),
            **self._activity.of_kv_events(),
        }

    def status(self) -> dict[str, Any]:
        config = self._config
        status = initial_status(config)
        shown = status["settings"]
        warnings = [*self._registration.warnings, self._missing_leg_warning, self._runtime_warning]
        if self._other_leg and self._other_leg.aliases - {tuple(config.aliases)}:
            warnings.append(
                "prefill and decode have different --model-aliases, and the frontend serves only "
                "those that both name; give both the same"
            )
        if model := self._model:
            warnings += model.warnings
            status["model_context_length"] = model.card.get("architectural_max_context_length")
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
            **id_forms(self._registration.worker_id),
            "warnings": [warning for warning in warnings if warning],
            "open_requests": self._handler.open_requests,
            "open_engine_calls": len(self._inflight.requests),
        }

    def variables_for_restart(self) -> dict[str, str]:
        return {TAINTS_VARIABLE: json.dumps(sorted(self._registration.taints))}

    async def _serve(self) -> None:
        await self._prepare()
        # The engine is watched during the drain too, so that one that dies then is noticed.
        watches = [self._engine_monitor.run(), self._stay_registered()]
        if self._config.request_plane == "nats":
            restart = self._shutdown.request_restart
            nats = NatsMonitor(self._config, self._dynamo, self._health, self._handler, restart)
            watches.append(self._shutdown.until_requested(nats.run()))
        if self._other_leg:
            watches.append(self._watch_other_leg(self._other_leg))
        await run_together(*watches)

    async def _prepare(self) -> None:
        config = self._config
        self._health.report(Check.START_UP, f"reading the files of the model {config.model_path}")
        self._model = await prepare_model(config)
        self._vocabulary = await asyncio.to_thread(Vocabulary.read, self._model.folder)
        self._health.report(Check.START_UP, f"reading the topology in {config.topology_folder}")
        self._registration.prepare(self._model, await wait_for_topology(config))
        endpoint = self._dynamo.endpoint
        self._handler.first_tokens = await endpoint.first_token_source(worker_type(config))
        self._health.report(Check.START_UP, None)

    async def _stay_registered(self) -> None:
        shutdown = self._shutdown
        monitor = DiscoveryMonitor(
            self._health, self._engine_monitor, self._registration, shutdown.request_restart
        )
        await shutdown.until_requested(monitor.run())

    def _decode_thinks_first(self) -> str | None:
        return self._other_leg.thinks_first() if self._other_leg else None

    async def _watch_other_leg(self, others: WorkersOfType) -> None:
        """Only a warning. If each leg waited for the other, Kubernetes would list neither."""
        role = _OTHER_LEG[self._config.disaggregation_mode]
        path = self._config.usual_path(role)
        alone_secs = 0
        while True:
            with suppress(Exception):  # the discovery monitor reports what fails here
                serving = self._health.state is State.SERVING
                alone_secs = 0 if await others.any_listed() else alone_secs + serving
            if not alone_secs:
                self._missing_leg_warning = None
            elif alone_secs >= _OTHER_LEG_WAIT_SECS and not self._missing_leg_warning:
                self._missing_leg_warning = (
                    f"no {role} worker is listed at {path}. Without one, the frontend answers no "
                    "request for this model in this namespace, not even from aggregated workers; "
                    "start one, or check why it is not ready"
                )
                logger.warning("%s", self._missing_leg_warning)
            await asyncio.sleep(1)

    async def _on_new_engine(self, settings: EngineSettings) -> None:
        log_settings(self._config, settings)
        self._handler.settings = replace(settings, vocabulary=self._vocabulary)
        self._inflight.last_handoff_at = -math.inf
        await self._collector.collect(settings.kv_feed, settings.engine.server.instance_id)
        await self._reporters.start(settings)

    async def _close_runtime(self) -> None:
        self._dynamo.runtime.shutdown()
        if serving := self._registration.serving:
            await asyncio.wait([serving])

    async def _bound_stalled_clients(self) -> None:
        queues = SendQueues(self._config.grpc_endpoint.port)
        while True:
            await asyncio.sleep(_STALL_CHECK_SECS)
            self._handler.admission.stalled_clients = stalled = self._handler.stalled_clients
            cut = 0
            if stalled > MAX_STALLED_CLIENTS // 2:
                excess = max(stalled - MAX_STALLED_CLIENTS, 0)
                with suppress(OSError):  # no descriptor is left, which is reported elsewhere
                    cut = await asyncio.to_thread(queues.cut_longest_stalled, excess)
            if cut:
                logger.warning(
                    "%d clients have stopped reading, so the %d that stopped first are cut off",
                    *(stalled, cut),
                )

    async def _sample_gauges(self) -> None:
        """On the event loop, since a scrape runs on another thread."""
        metrics = self._dynamo.metrics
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
