"""A sidecar that serves requests: its parts, wired together."""

import asyncio
import math
import time
from importlib.metadata import version

from sidecar.config import Config
from sidecar.config.parser import SETTINGS
from sidecar.kv_events.collector import Collector
from sidecar.lifecycle.card import add_taint_route
from sidecar.lifecycle.health import Health, State
from sidecar.lifecycle.model_files import fetch_model_files
from sidecar.lifecycle.monitor import DiscoveryMonitor, EngineMonitor, run_together
from sidecar.lifecycle.registration import Registration
from sidecar.lifecycle.runtime import Dynamo
from sidecar.lifecycle.shutdown import Drain, Step
from sidecar.lifecycle.startup import wait_for_topology
from sidecar.openengine.control import Control
from sidecar.openengine.pool import Pool
from sidecar.telemetry.reporters import Reporters
from sidecar.text import printable
from sidecar.translate.request import Target
from sidecar.worker.dispatcher import Dispatcher
from sidecar.worker.handler import Handler
from sidecar.worker.roles import starter_for

_GAUGE_SAMPLE_SECS = 0.25


class Worker:
    """Owns the connections to the engine and all that uses them. It runs on the event loop."""

    def __init__(self, config: Config, dynamo: Dynamo, health: Health) -> None:
        self._config = config
        self._dynamo = dynamo
        self._health = health
        endpoint = dynamo.endpoint
        metrics = dynamo.metrics
        address = config.grpc_endpoint
        timeout = config.grpc_connect_attempt_timeout_secs
        control = Control(address, timeout)
        self._pool = Pool.to(address, config.grpc_transport, config.grpc_connections, timeout)
        self._dispatcher = dispatcher = Dispatcher(self._pool, control)
        self._handler = Handler(dispatcher, starter_for(config, dispatcher, metrics), metrics)
        self._collector = Collector(endpoint, control, metrics, local_indexer=config.keeps_kv_index)
        self._reporters = Reporters(config, endpoint, control, metrics, dispatcher.open_calls)
        dispatcher.on_call_end = self._reporters.count
        self._registration = Registration(
            config, endpoint, self._pool, self._handler, self._on_new_engine
        )
        add_taint_route(dynamo.runtime, endpoint, self._registration.placement)
        self._engine_monitor = EngineMonitor(config, health, control, dispatcher)
        self.drain: Drain | None = Drain(config, self._registration, dispatcher, self._handler)
        self.closers: dict[str, Step] = {
            "stopping the reporters": self._reporters.stop,
            "closing the KV event relay": self._collector.close,
            "closing Dynamo's runtime": self._close_runtime,
        }

    async def run(self) -> None:
        await run_together(self._sample_gauges(), self._serve())

    def status(self) -> dict[str, object]:
        config = self._config
        settings = {
            name: {"value": getattr(config, name), "source": config.sources[name]}
            for name in SETTINGS
            if name != "canary_payload"  # it holds a prompt
        }
        engine = None
        if target := self._registration.target:
            server = target.engine.server
            engine = {
                "name": printable(server.engine_name),
                "version": printable(server.engine_version),
                "instance_id": printable(server.instance_id),
                "model": printable(target.engine.model_name),
            }
            if config.context_length is None:
                settings["context_length"] = {"value": target.context_length, "source": "engine"}
        return {
            "version": version("trtllm-sidecar"),
            "worker_id": self._registration.worker_id,
            "engine": engine,
            "settings": settings,
            "open_requests": self._handler.open_requests,
            "open_engine_calls": len(self._dispatcher.exchanges),
            "tasks": len(asyncio.all_tasks()),
        }

    async def _serve(self) -> None:
        await fetch_model_files(self._config.model_path)
        self._registration.placement.topology = await wait_for_topology(self._config)
        discovery = DiscoveryMonitor(self._health, self._engine_monitor, self._registration)
        await run_together(self._engine_monitor.run(), discovery.run())

    async def _on_new_engine(self, target: Target) -> None:
        self._dispatcher.last_handoff_at = -math.inf
        await self._collector.collect(target.kv_feed, target.engine.server.instance_id)
        await self._reporters.start(target)

    async def _close_runtime(self) -> None:
        self._dynamo.runtime.shutdown()
        if serving := self._registration.serving:
            await asyncio.wait([serving])

    async def _sample_gauges(self) -> None:
        """On the event loop, since a scrape runs on another thread."""
        metrics = self._dynamo.metrics
        states = {state: metrics.state.labels(state.value) for state in State}
        while True:
            for state, gauge in states.items():
                gauge.set(state is self._health.state)
            metrics.open_requests.set(self._handler.open_requests)
            metrics.pool_calls.set(sum(self._pool.loads))
            metrics.pool_busiest.set(max(self._pool.loads))
            due = time.monotonic() + _GAUGE_SAMPLE_SECS
            await asyncio.sleep(_GAUGE_SAMPLE_SECS)
            metrics.loop_lag.observe(max(0.0, time.monotonic() - due))
