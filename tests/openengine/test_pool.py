import asyncio
from contextlib import asynccontextmanager

from sidecar.config.values import grpc_endpoint
from sidecar.fake_engine import EngineOptions, FakeEngine, Fault
from sidecar.openengine.grpcio_transport import GrpcioConnection
from sidecar.openengine.pool import Pool
from sidecar.openengine.v1 import generation_pb2 as pb
from tests.support.ports import free_port
from tests.support.waiting import eventually


class Heard:
    def __init__(self, pool, request_id="id", max_tokens=3, **fields):
        request = pb.GenerateRequest(
            request_id=request_id,
            model="toy",
            token_ids={"ids": [10] * fields.pop("prompt", 1)},
            stopping={"max_tokens": max_tokens},
            **fields,
        )
        self.messages = []
        self.status = asyncio.get_running_loop().create_future()
        self.call = pool.generate(request.SerializeToString(), (), self)

    def on_message(self, payload):
        self.messages.append(payload)

    def on_status(self, code, details):
        self.status.set_result(code)


@asynccontextmanager
async def pool_to(address, connections=1):
    pool = Pool(GrpcioConnection(grpc_endpoint(address), 5) for _ in range(connections))
    try:
        yield pool
    finally:
        await pool.close()


async def test_connections_are_separate_and_the_least_loaded_is_chosen():
    async with FakeEngine() as engine, pool_to(engine.address, 3) as pool:
        engine.inject(Fault("stall", times=7))
        calls = []
        for number in range(6):
            calls.append(Heard(pool, str(number)))
            await eventually(lambda: engine.open_requests == len(calls))
        assert len({asked.peer for asked in engine.requests}) == 3
        calls[1].call.cancel()
        assert sorted(pool.loads) == [1, 2, 2]
        Heard(pool, "next")
        await eventually(lambda: len(engine.requests) == 7)
        assert engine.requests[-1].peer == engine.requests[1].peer
        await eventually(lambda: engine.requests[1].outcome == "cancelled")
        assert not calls[1].status.done()


async def test_messages_above_grpcs_default_limit_pass_both_ways():
    async with FakeEngine() as engine, pool_to(engine.address) as pool:
        logprobs = {"return_prompt_logprobs": True, "prompt_candidates": {"top_n": 100}}
        padding = {"padding": "x" * (8 << 20)}
        heard = Heard(pool, prompt=2500, response=logprobs, extra=padding)
        assert await heard.status == "OK"
        assert len(heard.messages[0]) > 4 << 20
        assert pool.loads == [0]


async def test_proxy_variables_are_ignored(monkeypatch):
    for name in ("grpc_proxy", "https_proxy", "http_proxy"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{free_port()}")
    for name in ("no_proxy", "no_grpc_proxy"):
        monkeypatch.delenv(name, raising=False)
    async with FakeEngine() as engine, pool_to(engine.address) as pool:
        assert await Heard(pool).status == "OK"


async def test_it_reports_an_absent_engine_and_reconnects():
    port = free_port()
    async with pool_to(f"127.0.0.1:{port}") as pool:
        assert await Heard(pool).status == "UNAVAILABLE"
        async with FakeEngine(EngineOptions(port=port)):
            await pool.connect()
            assert await Heard(pool).status == "OK"


async def test_a_paused_call_delays_no_other_and_resumes_whole():
    async with FakeEngine() as engine, pool_to(engine.address) as pool:
        paused = Heard(pool, "paused", max_tokens=500)
        paused.call.pause()
        assert await Heard(pool, max_tokens=1000).status == "OK"
        assert not paused.status.done()
        paused.call.resume()
        assert (await paused.status, len(paused.messages)) == ("OK", 501)
