"""How calls to an engine end, held against real gRPC and against its stand-in."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from sidecar.fake_engine import EngineOptions, FakeEngine, Fault
from sidecar.openengine.control import Control, ControlError
from sidecar.openengine.v1 import generation_pb2 as pb
from sidecar.worker.config.values import grpc_endpoint
from tests.support.calls import Heard, pool_to
from tests.support.ports import free_port
from tests.support.simulation.grpc_calls import Network
from tests.support.waiting import eventually

REQUEST = pb.GenerateRequest(
    request_id="id", model="toy", token_ids={"ids": [10]}, stopping={"max_tokens": 3}
).SerializeToString()


class Contract:
    @pytest.fixture
    async def parts(self, network, monkeypatch):
        # So that one method never answers.
        monkeypatch.setattr(
            "sidecar.fake_engine.control.Control.GetLoad", lambda *_: asyncio.Future()
        )
        async with AsyncExitStack() as cleanup:
            engine = await cleanup.enter_async_context(FakeEngine(EngineOptions(port=free_port())))
            pool = await cleanup.enter_async_context(pool_to(engine.address, "grpcio"))
            control = Control(grpc_endpoint(engine.address), 30)
            cleanup.push_async_callback(control.close)
            yield engine, pool, control

    async def test_a_status_comes_after_the_messages_before_it(self, parts):
        engine, pool, _ = parts
        code, messages = await Heard(pool, REQUEST).outcome()
        assert (code, len(messages)) == ("OK", 4)
        engine.inject(Fault("status", code="INVALID_ARGUMENT", message="why", after_tokens=2))
        heard = Heard(pool, REQUEST)
        assert (await heard.status, len(heard.messages)) == ("INVALID_ARGUMENT", 2)
        assert heard.details == "why"

    async def test_a_cancelled_call_ends_at_the_server(self, parts):
        engine, pool, _ = parts
        engine.inject(Fault("stall"))
        heard = Heard(pool, REQUEST)
        await eventually(lambda: engine.open_requests)
        heard.call.cancel()
        await eventually(lambda: engine.requests[0].outcome == "cancelled")

    async def test_a_server_that_stops_is_unavailable_to_open_calls_and_to_new_ones(self, parts):
        engine, pool, control = parts
        engine.inject(Fault("stall"))
        heard = Heard(pool, REQUEST)
        await eventually(lambda: engine.open_requests)
        await engine.stop()
        assert await heard.status == "UNAVAILABLE"
        with pytest.raises(ControlError) as raised:
            await control.health(30)
        assert (raised.value.is_unavailable, raised.value.connected) == (True, False)

    async def test_a_refusal_a_missing_method_and_silence_differ(self, parts):
        engine, _, control = parts
        engine.inject(Fault("health_status", code="UNAVAILABLE"))
        with pytest.raises(ControlError) as raised:
            await control.health(30)
        assert (raised.value.is_unavailable, raised.value.connected) == (True, True)
        assert not await control.speaks_smg(30)
        with pytest.raises(ControlError) as raised:
            await control.load(0.05)
        assert raised.value.is_silence


class TestTheStandIn(Contract):
    @pytest.fixture
    async def network(self, clock, monkeypatch):
        Network(monkeypatch)


class TestTheRealLibrary(Contract):
    @pytest.fixture
    def network(self):
        pass
