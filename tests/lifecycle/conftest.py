"""A worker in this process, on Dynamo's real runtime with file discovery."""

import asyncio
from contextlib import AsyncExitStack
from dataclasses import dataclass, field

import pytest

from sidecar.app.settings import effective_settings
from sidecar.config import parse_config
from sidecar.dynamo_io.runtime import Endpoint
from sidecar.fake_engine import EngineOptions, FakeEngine, write_toy_model
from sidecar.launch.commands import loopback_variables
from sidecar.lifecycle.discovery_monitor import DiscoveryMonitor
from sidecar.lifecycle.engine_health import EngineHealth
from sidecar.lifecycle.engine_monitor import EngineMonitor
from sidecar.lifecycle.health import Health
from sidecar.lifecycle.runtime_monitor import open_runtime
from sidecar.membership.registration import KEPT_VARIABLES, Registration
from sidecar.model.files import prepare_model
from sidecar.openengine.control import Control
from sidecar.openengine.handshake import handshake
from sidecar.openengine.pool import Pool
from sidecar.serving.handler import Handler
from sidecar.serving.inflight import InFlight
from sidecar.serving.roles import Roles
from sidecar.telemetry.metrics import Metrics


@dataclass
class Parts:
    engine: FakeEngine
    health: Health
    inflight: InFlight
    registration: Registration
    engine_monitor: EngineMonitor
    settings: object
    states: list
    restarts: list = field(default_factory=list)
    tasks: list = field(default_factory=list)

    def start_monitors(self):
        discovery = DiscoveryMonitor(
            self.health, self.engine_monitor, self.registration, self.restarts.append
        )
        self.tasks += map(asyncio.create_task, (self.engine_monitor.run(), discovery.run()))


@pytest.fixture
def discovery(tmp_path, monkeypatch):
    for name, value in loopback_variables(tmp_path / "discovery").items():
        monkeypatch.setenv(name, value)
    # Opening the runtime sets these.
    for name in ("ETCD", "NATS"):
        monkeypatch.setenv(f"{name}_STARTUP_CONNECT_TIMEOUT_SECONDS", "3")
    monkeypatch.setenv("DYN_FPM_TRACE", "0")
    for name in KEPT_VARIABLES:
        monkeypatch.setenv(name, "")
        monkeypatch.delenv(name)
    return tmp_path / "discovery/v1"


@pytest.fixture
async def build(tmp_path, discovery):
    model = write_toy_model(tmp_path / "toy")

    async def build_parts(**options):
        engine = await cleanup.enter_async_context(FakeEngine(EngineOptions(**options)))
        flags = [f"--grpc-endpoint={engine.address}", f"--model-path={model}"]
        flags += ["--discovery-backend=file", "--event-plane=zmq", "--verify-model=false"]
        config = parse_config([*flags, "--grpc-retry-interval-secs=0.05"], {})
        states = []
        health = Health(EngineHealth(10, 60, 1000), lambda h, _: states.append(h.state))
        endpoint = Endpoint(await open_runtime(config, health), config.endpoint_path)
        metrics = Metrics()
        control = Control(config.grpc_endpoint, 5)
        pool = Pool.to(config.grpc_endpoint, "builtin", 1, 5)
        inflight = InFlight(pool, control)
        handler = Handler(inflight, Roles(config, inflight, metrics), metrics)
        registration = Registration(config, endpoint, handler, lambda _: asyncio.sleep(0))
        registration.prepare(await prepare_model(config), {})
        monitor = EngineMonitor(config, health, inflight, effective_settings)
        settings = effective_settings(config, await handshake(control, "toy", 5))
        parts = Parts(engine, health, inflight, registration, monitor, settings, states)

        async def close():
            for task in parts.tasks:
                task.cancel()
            await asyncio.gather(*parts.tasks, return_exceptions=True)
            endpoint.runtime.shutdown()
            await asyncio.gather(*filter(None, [registration.serving]))
            handler.close()
            await asyncio.gather(pool.close(), control.close())

        cleanup.push_async_callback(close)
        return parts

    async with AsyncExitStack() as cleanup:
        yield build_parts
