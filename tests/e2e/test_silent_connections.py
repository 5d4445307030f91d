"""Connections that stay open and pass nothing, as behind a broken proxy.

Each waits for a real timer of gRPC, NATS or ZMQ.
"""

import signal
from threading import Timer
from urllib.parse import urlsplit

import pytest

from sidecar.worker.config.settings import TRANSPORTS
from tests.support.kv import Place, Router, wait_subscribed, worker_id
from tests.support.ports import free_port
from tests.support.proxy import Proxy
from tests.support.services import start_nats
from tests.support.traffic import assert_whole_answer, open_streams
from tests.support.waiting import wait_until


@pytest.mark.exhaustive
@pytest.mark.parametrize("transport", TRANSPORTS)
def test_silent_grpc_connections_are_replaced(stack, transport):
    port = free_port()
    with Proxy(port) as proxy:
        options = {"grpc_endpoint": proxy.address, "grpc_transport": transport}
        worker = stack.worker(sidecar={**options, "grpc_connections": 2}, port=port, step_ms=10)
        frontend = stack.frontend(migration_limit=3).wait_ready()
        with open_streams(frontend, [worker.engine], tokens=200):
            proxy.silence()
        assert_whole_answer(frontend)
        assert worker.state_changes == ["serving"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_long_silence_of_a_healthy_engine_ends_no_connection(stack, transport):
    """The engine would end a connection that pinged it too often."""
    worker = stack.worker(sidecar={"grpc_transport": transport})
    frontend = stack.frontend().wait_ready()
    worker.engine.inject("stall", after_tokens=1, seconds=28)
    assert_whole_answer(frontend)
    assert worker.state_changes == ["serving"]
    assert "silent" not in worker.sidecar.log


@pytest.mark.exhaustive
@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_frozen_engine_keeps_its_streams_within_a_raised_limit(stack, transport):
    sidecar = {"grpc_transport": transport, "engine_freeze_timeout_secs": 60}
    worker = stack.worker(sidecar=sidecar, step_ms=10)
    with open_streams(stack.frontend().wait_ready(), [worker.engine], tokens=500, count=1):
        worker.engine.signal(signal.SIGSTOP)
        # The pause is the fault, and must outlast a ping and its usual timeout.
        Timer(26, worker.engine.signal, [signal.SIGCONT]).start()


@pytest.mark.exhaustive
def test_a_silent_connection_to_nats_restarts_the_sidecar(stack):
    stack.variables.update(start_nats(stack), DYN_REQUEST_PLANE="nats")
    with Proxy(urlsplit(stack.variables["NATS_SERVER"]).port) as proxy:
        worker = stack.worker(variables={"NATS_SERVER": f"nats://{proxy.address}"})
        frontend = stack.frontend().wait_ready()
        proxy.silence()
        worker.sidecar.wait_until_it_serves(2)
        assert worker.state_changes == ["serving", "draining", "serving"]
        frontend.wait_ready()


@pytest.mark.exhaustive
@pytest.mark.parametrize("replay", [True, False])
def test_a_silent_kv_event_connection_is_replaced(stack, replay):
    port = free_port()
    with Proxy(port) as proxy:
        engine = {"kv_events_endpoint": f"tcp://127.0.0.1:{port}"}
        sidecar = {"kv_events_endpoint": f"tcp://{proxy.address}"}
        if replay:
            engine["kv_replay_endpoint"] = f"tcp://127.0.0.1:{free_port()}"
            sidecar["kv_events_replay_endpoint"] = engine["kv_replay_endpoint"]
        worker = stack.worker(sidecar=sidecar, **engine)
        router = Router(stack.frontend(router_mode="kv").wait_ready())
        place = Place(worker_id(worker), 0)
        wait_subscribed(worker.engine)
        router.settle(place)
        proxy.silence()
        router.store(place)
        wait_until(lambda: any(c[0].is_set() for c in proxy.connections), "a new connection")
        wait_subscribed(worker.engine, 2)
        router.assert_finds(router.store(place), place)
