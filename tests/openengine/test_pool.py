import pytest

from sidecar.fake_engine import EngineOptions, FakeEngine, Fault, server
from sidecar.openengine import pool as pooling
from sidecar.openengine.http2.link import Link, Pacer
from sidecar.openengine.pool import Pool
from sidecar.openengine.v1 import generation_pb2 as pb
from sidecar.worker.config.values import grpc_endpoint
from tests.support.calls import Heard, pool_to
from tests.support.ports import free_port
from tests.support.waiting import eventually


def ask(pool, request_id="id", max_tokens=3, prompt=1, **fields):
    request = pb.GenerateRequest(
        request_id=request_id,
        model="toy",
        token_ids={"ids": [10] * prompt},
        stopping={"max_tokens": max_tokens},
        **fields,
    )
    return Heard(pool, request.SerializeToString())


async def test_connections_fill_one_by_one_and_then_the_least_loaded_is_chosen(
    transport, monkeypatch
):
    monkeypatch.setattr(pooling, "CALLS_PER_CONNECTION", 2)
    async with FakeEngine() as engine, pool_to(engine.address, transport, 3) as pool:
        engine.inject(Fault("stall", times=7))
        calls = []
        for number in range(6):
            calls.append(ask(pool, str(number)))
            await eventually(lambda: engine.open_requests == len(calls))
        peers = [asked.peer for asked in engine.requests]
        assert (len(set(peers)), peers[::2]) == (3, peers[1::2])
        calls[1].call.cancel()
        assert sorted(pool.loads) == [1, 2, 2]
        ask(pool, "next")
        await eventually(lambda: len(engine.requests) == 7)
        assert engine.requests[-1].peer == engine.requests[1].peer
        await eventually(lambda: engine.requests[1].outcome == "cancelled")
        assert not calls[1].ended.done()
        for number in range(3):
            ask(pool, f"further {number}")
        assert pool.loads == [3, 3, 3]


@pytest.mark.parametrize("with_data", [True, False])
async def test_grpcs_server_takes_frequent_pings_only_with_data_between_them(with_data):
    async with FakeEngine() as engine, pool_to(engine.address, "builtin") as pool:
        await pool.connect()
        link = pool.choose().link()
        for number in range(8):
            if with_data:
                assert await ask(pool, str(number)).status == "OK"
            link._keepalive.received = False
            link.ping()
            await eventually(lambda: link._keepalive.received or link.multiplexer.closing_reason)
        assert ("too_many_pings" in link.multiplexer.closing_reason) != with_data


async def test_a_connection_is_filled_only_to_the_servers_limit(monkeypatch):
    options = [*server._SERVER_OPTIONS, ("grpc.max_concurrent_streams", 2)]
    monkeypatch.setattr(server, "_SERVER_OPTIONS", options)
    async with FakeEngine() as engine, pool_to(engine.address, "builtin", 3) as pool:
        await pool.connect()
        engine.inject(Fault("stall", times=5))
        for number in range(5):
            ask(pool, str(number))
        await eventually(lambda: engine.open_requests == 5)
        assert pool.loads == [2, 2, 1]


@pytest.mark.parametrize(
    ("streams", "pace_reads", "paced"), [(40, True, True), (31, True, False), (40, False, False)]
)
async def test_reads_are_paced_only_while_many_streams_are_open(
    monkeypatch, streams, pace_reads, paced
):
    pauses, pause = [], Pacer.pause
    monkeypatch.setattr(Pacer, "pause", lambda *given: pauses.append(pause(*given)))
    async with FakeEngine(EngineOptions(step_ms=5)) as engine:
        pool = Pool.to(grpc_endpoint(engine.address), "builtin", 8, 30, pace_reads=pace_reads)
        calls = [ask(pool, str(number), max_tokens=20) for number in range(streams)]
        assert [(await call.status, len(call.messages)) for call in calls] == [("OK", 21)] * streams
        await pool.close()
    assert bool(pauses) == paced


async def test_a_long_read_ends_its_connections_turn(monkeypatch):
    still_reading, receive = [], Link.data_received

    def watched(link, data):
        receive(link, data)
        if len(data) >= 64 << 10:
            still_reading.append(link._socket.is_reading())

    monkeypatch.setattr(Link, "data_received", watched)
    async with FakeEngine() as engine, pool_to(engine.address, "builtin") as pool:
        logprobs = {"return_prompt_logprobs": True, "prompt_candidates": {"top_n": 100}}
        assert await ask(pool, prompt=2500, response=logprobs).status == "OK"
    assert set(still_reading) == {False}


async def test_messages_above_grpcs_default_limit_pass_both_ways(transport):
    async with FakeEngine() as engine, pool_to(engine.address, transport) as pool:
        logprobs = {"return_prompt_logprobs": True, "prompt_candidates": {"top_n": 100}}
        padding = {"padding": "x" * (8 << 20)}
        heard = ask(pool, prompt=2500, response=logprobs, extra=padding)
        assert await heard.status == "OK"
        assert len(heard.messages[0]) > 4 << 20
        assert pool.loads == [0]


async def test_proxy_variables_are_ignored(transport, monkeypatch):
    for name in ("grpc_proxy", "https_proxy", "http_proxy"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{free_port()}")
    for name in ("no_proxy", "no_grpc_proxy"):
        monkeypatch.delenv(name, raising=False)
    async with FakeEngine() as engine, pool_to(engine.address, transport) as pool:
        assert await ask(pool).status == "OK"


async def test_it_reports_an_absent_engine_and_reconnects(transport):
    port = free_port()
    async with pool_to(f"127.0.0.1:{port}", transport) as pool:
        assert await ask(pool).status == "UNAVAILABLE"
        async with FakeEngine(EngineOptions(port=port)):
            await pool.connect()
            assert await ask(pool).status == "OK"


async def test_a_paused_call_delays_no_other_and_resumes_whole(transport):
    async with FakeEngine() as engine, pool_to(engine.address, transport) as pool:
        paused = ask(pool, "paused", max_tokens=500)
        paused.call.pause()
        assert await ask(pool, max_tokens=1000).status == "OK"
        assert not paused.ended.done()
        paused.call.resume()
        assert (await paused.status, len(paused.messages)) == ("OK", 501)
