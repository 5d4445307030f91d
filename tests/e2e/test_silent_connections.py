"""Connections that stay open and pass nothing, as behind a broken proxy."""

import signal
from threading import Timer
from urllib.parse import urlsplit

import pytest

from tests.support.kv import Place, Router, wait_subscribed, worker_id
from tests.support.ports import free_port
from tests.support.proxy import Proxy
from tests.support.services import start_nats
from tests.support.stack import side_by_side
from tests.support.traffic import assert_whole_answer, open_streams
from tests.support.waiting import wait_until


def every_grpc_connection(stack, transport):
    port = free_port()
    with Proxy(port) as proxy:
        options = {"grpc_endpoint": proxy.address, "grpc_transport": transport}
        worker = stack.worker(sidecar={**options, "grpc_connections": 2}, port=port, step_ms=10)
        frontend = stack.frontend(migration_limit=3).wait_ready()
        with open_streams(frontend, [worker.engine], tokens=200):
            proxy.silence()
        assert_whole_answer(frontend)
        assert "replacing a silent control connection" in worker.sidecar.log
        assert worker.state_changes == ["serving"]


def a_long_silence_of_a_healthy_engine(stack, transport):
    """The engine would end a connection that pinged it too often."""
    worker = stack.worker(sidecar={"grpc_transport": transport})
    frontend = stack.frontend().wait_ready()
    worker.engine.inject("stall", after_tokens=1, seconds=28)
    assert_whole_answer(frontend)
    assert worker.state_changes == ["serving"]
    assert "silent" not in worker.sidecar.log


def a_frozen_engine_within_a_raised_limit(stack, transport):
    sidecar = {"grpc_transport": transport, "engine_freeze_timeout_secs": 60}
    worker = stack.worker(sidecar=sidecar, step_ms=10)
    with open_streams(stack.frontend().wait_ready(), [worker.engine], tokens=500, count=1):
        worker.engine.signal(signal.SIGSTOP)
        # The pause is the fault, and must outlast a ping and its usual timeout.
        Timer(26, worker.engine.signal, [signal.SIGCONT]).start()


def dynamos_connection_to_nats(stack, plane):
    stack.variables.update(start_nats(stack), DYN_REQUEST_PLANE=plane)
    with Proxy(urlsplit(stack.variables["NATS_SERVER"]).port) as proxy:
        worker = stack.worker(variables={"NATS_SERVER": f"nats://{proxy.address}"})
        frontend = stack.frontend().wait_ready()
        proxy.silence()
        worker.sidecar.wait_for_log("now draining: no request gets through NATS")
        worker.sidecar.wait_for_log("now serving", count=2)
        frontend.wait_ready()


def the_kv_event_connection(stack, replay):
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


CASES = [
    (every_grpc_connection, "builtin"),
    (every_grpc_connection, "grpcio"),
    (a_long_silence_of_a_healthy_engine, "builtin"),
    (a_long_silence_of_a_healthy_engine, "grpcio"),
    (a_frozen_engine_within_a_raised_limit, "builtin"),
    (a_frozen_engine_within_a_raised_limit, "grpcio"),
    (dynamos_connection_to_nats, "nats"),
    (the_kv_event_connection, True),
    (the_kv_event_connection, False),
]


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    with side_by_side(CASES, tmp_path_factory) as outcomes:
        yield outcomes


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case[0].__name__}-{case[1]}")
def test_silence_of(outcomes, case):
    outcomes[case].result()
