"""The sidecar's life: build, wait for the engine, register, serve, drain."""

import asyncio
import logging
import signal
import time
from collections.abc import Callable
from contextlib import AsyncExitStack

from dynamo._core import DistributedRuntime

from sidecar.config import Config
from sidecar.openengine.control import Control
from sidecar.openengine.facts import EngineFacts
from sidecar.openengine.grpcio_transport import GrpcioConnection
from sidecar.openengine.handshake import EngineNotReady, EngineUnusable, meet_engine
from sidecar.openengine.pool import Pool
from sidecar.telemetry.metrics import Metrics
from sidecar.worker.dispatcher import Dispatcher
from sidecar.worker.handler import Handler
from sidecar.worker.model_files import fetch_model_files
from sidecar.worker.registration import add_taint_route, register
from sidecar.worker.roles import starter_for
from sidecar.worker.target import settle_target
from sidecar.worker.topology import wait_for_topology

logger = logging.getLogger(__name__)

_REMINDER_SECS = 30


async def _wait_for_engine(control: Control, config: Config) -> EngineFacts:
    deadline = time.monotonic() + config.grpc_startup_deadline_secs
    next_reminder = 0.0
    while True:
        timeout = min(config.grpc_connect_attempt_timeout_secs, deadline - time.monotonic())
        try:
            return await meet_engine(control, config.model_name, max(timeout, 0.1))
        except EngineNotReady as reason:
            if (now := time.monotonic()) >= deadline:
                raise EngineUnusable(
                    f"no ready engine at {control.address} after "
                    f"{config.grpc_startup_deadline_secs:g} s ({reason}); check the engine's log "
                    "and --grpc-endpoint, or raise --grpc-startup-deadline-secs"
                ) from None
            if now >= next_reminder:
                logger.info("waiting for the engine at %s: %s", control.address, reason)
                next_reminder = now + _REMINDER_SECS
        await asyncio.sleep(min(config.grpc_retry_interval_secs, deadline - now))


async def _serve(runtime: DistributedRuntime, config: Config) -> None:
    address, timeout = config.grpc_endpoint, config.grpc_connect_attempt_timeout_secs
    async with AsyncExitStack() as stack:
        control = Control(address, timeout)
        stack.push_async_callback(control.close)
        pool = Pool(GrpcioConnection(address, timeout) for _ in range(config.grpc_connections))
        stack.push_async_callback(pool.close)
        await fetch_model_files(config.model_path)
        topology = await wait_for_topology(config)
        target = settle_target(config, await _wait_for_engine(control, config))
        await asyncio.wait_for(pool.connect(), timeout)
        dispatcher, metrics = Dispatcher(pool, control), Metrics()
        stack.push_async_callback(dispatcher.finish_aborts)
        stack.push_async_callback(dispatcher.finish_exchanges)
        handler = Handler(target, dispatcher, starter_for(config, dispatcher, metrics))
        stack.callback(handler.close)

        endpoint = runtime.endpoint(config.endpoint_path)
        endpoint.metrics.register_prometheus_expfmt_callback(metrics.render)
        await register(endpoint, config, target, topology)
        add_taint_route(runtime, endpoint)
        serving = endpoint.serve_endpoint(handler.generate, graceful_shutdown=True)
        logger.info("serving '%s' as %s", config.model_name, config.endpoint_path)
        _on_signal(runtime.shutdown)
        await serving


def _on_signal(callback: Callable[[], object]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, callback)


async def run(config: Config) -> None:
    runtime = DistributedRuntime(
        asyncio.get_running_loop(),
        config.discovery_backend,
        config.request_plane,
        event_plane=config.event_plane,
        response_plane=config.response_plane,
    )
    runtime.set_health_status(True)
    serving = asyncio.create_task(_serve(runtime, config))
    _on_signal(serving.cancel)
    try:
        await asyncio.wait([serving])
        if not serving.cancelled():
            serving.result()
    finally:
        runtime.shutdown()
