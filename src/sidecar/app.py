"""The sidecar's life: build, wait for the engine, register, serve, drain."""

import asyncio
import logging
import math
import os
import signal
from contextlib import suppress

from sidecar.config import Config
from sidecar.kv_events.collector import Collector
from sidecar.lifecycle.drain import drain
from sidecar.lifecycle.http import serve_http
from sidecar.lifecycle.probes import Probes
from sidecar.lifecycle.vitals import report_vitals
from sidecar.lifecycle.watch import EngineWatch
from sidecar.openengine.control import Control
from sidecar.openengine.pool import Pool
from sidecar.telemetry.reporters import Reporters
from sidecar.translate.request import Target
from sidecar.worker.dispatcher import Dispatcher
from sidecar.worker.handler import Handler
from sidecar.worker.model_files import fetch_model_files
from sidecar.worker.presence import Presence
from sidecar.worker.registration import add_taint_route
from sidecar.worker.roles import starter_for
from sidecar.worker.runtime import open_runtime
from sidecar.worker.topology import wait_for_topology

logger = logging.getLogger(__name__)

_LAST_WORDS_SECS = 2


class App:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._runtime, endpoint, self._metrics = open_runtime(config)
        address, timeout = config.grpc_endpoint, config.grpc_connect_attempt_timeout_secs
        control = Control(address, timeout)
        self._pool = Pool.to(address, config.grpc_transport, config.grpc_connections, timeout)
        self._dispatcher, metrics = Dispatcher(self._pool, control), self._metrics
        self._handler = Handler(
            self._dispatcher, starter_for(config, self._dispatcher, metrics), metrics
        )
        self._collector = Collector(endpoint, control, metrics, local_indexer=config.keeps_kv_index)
        self._reporters = Reporters(config, endpoint, control, metrics, self._dispatcher.open_calls)
        self._dispatcher.on_call_end = self._reporters.count
        self._presence = Presence(config, endpoint, self._pool, self._handler, self._on_new_engine)
        add_taint_route(self._runtime, endpoint, self._presence.placement)
        self._watch = EngineWatch(config, control, self._dispatcher, self._presence)
        self._drain_wanted, self._drained = asyncio.Event(), asyncio.Event()
        self._signalled = self._was_listed = False

    async def run(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal, number)
        _warn_of_liveness_overrides(self._config)
        await self._serve_probes()
        vitals = report_vitals(self._metrics, self._watch.machine, self._handler, self._pool)
        steps = self._serve(), self._drain(), self._guard(), vitals
        tasks = [asyncio.create_task(step) for step in steps]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            for task in tasks:
                task.cancel()
            await self._shut_down()

    async def _serve(self) -> None:
        await fetch_model_files(self._config.model_path)
        self._presence.placement.topology = await wait_for_topology(self._config)
        await self._watch.run()

    async def _on_new_engine(self, target: Target) -> None:
        self._dispatcher.last_handoff_at = -math.inf
        await self._collector.collect(target.kv_feed, target.engine.server.instance_id)
        await self._reporters.start(target)

    async def _drain(self) -> None:
        await self._drain_wanted.wait()
        await drain(self._config, self._dispatcher, self._handler, listed=self._was_listed)

    async def _guard(self) -> None:
        """Dynamo stops serving by itself when it loses its lease in discovery."""
        while self._presence.serving is None:
            await asyncio.sleep(1)
        await asyncio.shield(self._presence.serving)
        raise RuntimeError("Dynamo's runtime has shut down; its log above says why")

    def _request_drain(self, reason: str) -> None:
        if not self._drain_wanted.is_set():
            self._was_listed = self._presence.listed
            self._watch.machine.drain(reason)
            self._drain_wanted.set()

    async def _drain_on_call(self) -> None:
        self._request_drain("POST /drain was called")
        await self._drained.wait()

    def _on_signal(self, number: signal.Signals) -> None:
        if self._signalled:
            logger.warning("a second signal: exiting at once")
            os._exit(128 + number)
        self._signalled = True
        self._request_drain(f"{number.name} was received")

    async def _serve_probes(self) -> None:
        config, machine = self._config, self._watch.machine
        if config.probe_port is None:
            return
        probes = Probes(
            config, machine, self._presence, self._handler, self._dispatcher, self._drain_on_call
        )
        try:
            self._probe_server = await serve_http(
                config.probe_host, config.probe_port, probes.answer
            )
        except OSError as error:
            raise OSError(f"{error}; choose another --probe-port or --probe-host") from error

    async def _shut_down(self) -> None:
        # Whatever is left in discovery expires with our lease.
        presence = self._presence
        for step in (
            presence.remove_card,
            presence.leave,
            self._reporters.stop,
            self._collector.close,
        ):
            with suppress(Exception):
                await asyncio.wait_for(step(), _LAST_WORDS_SECS)
        self._runtime.shutdown()
        if self._presence.serving:
            await asyncio.wait([self._presence.serving], timeout=_LAST_WORDS_SECS)
        self._drained.set()
        await asyncio.sleep(0.05)  # for the reply to POST /drain


def _warn_of_liveness_overrides(config: Config) -> None:
    for name in ("canary_enabled", "endpoint_health_status"):
        if getattr(config, name):
            logger.warning(
                "%s makes /live on DYN_SYSTEM_PORT fail while the engine is away, which can "
                "deadlock a pod; unset it, or point the pod's probes at --probe-port",
                config.sources[name],
            )
