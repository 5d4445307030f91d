"""Both transports against grpcio's server, straight and through a rough proxy."""

import asyncio
import random
import time
from contextlib import asynccontextmanager, nullcontext

import grpc
import pytest

from sidecar.openengine import MAX_MESSAGE_BYTES
from sidecar.openengine import pool as pool_module
from sidecar.worker.translate.errors import ErrorKind, from_status
from tests.support.calls import Heard, pool_to
from tests.support.waiting import eventually
from tests.support.wire import listening, rough_proxy


@asynccontextmanager
async def grpc_server(generate, address="127.0.0.1:0", **options):
    server = grpc.aio.server(options=[(f"grpc.{name}", value) for name, value in options.items()])
    methods = {"Generate": grpc.unary_stream_rpc_method_handler(generate)}
    service = grpc.method_handlers_generic_handler("openengine.v1.Inference", methods)
    server.add_generic_rpc_handlers([service])
    server.address = address.replace(":0", f":{server.add_insecure_port(address)}")
    await server.start()
    try:
        yield server
    finally:
        await server.stop(0)


@pytest.fixture(params=["straight", "rough"])
def connected(request, transport):
    @asynccontextmanager
    async def connect(generate, **options):
        way = rough_proxy if request.param == "rough" else nullcontext
        async with (
            grpc_server(generate, **options) as server,
            way(server.address) as address,
            pool_to(address, transport) as pool,
        ):
            yield pool
            assert pool.loads == [0]

    return connect


def pieces_of(request):
    return [request[:size] for size in (0, 1, 100, 16379, 16380, len(request))]


async def echo(request, context):
    for piece in pieces_of(request):
        yield piece


async def test_interleaved_calls_of_many_sizes_arrive_whole(connected):
    rng = random.Random(1)
    requests = [rng.randbytes(size) for size in (0, 1, 5, 16379, 65531, 300_000, 1_500_000)]
    async with connected(echo) as pool:
        for request, heard in [(request, Heard(pool, request)) for request in requests]:
            assert await heard.outcome() == ("OK", pieces_of(request))


async def test_every_status_keeps_its_text_with_and_without_messages(connected):
    text = "100% wrong:\n\tnaïve 日本 %41"

    async def fail(request, context):
        code, count = request.decode().split()
        for _ in range(int(count)):
            yield b"m"
        await context.abort(grpc.StatusCode[code], text)

    async with connected(fail) as pool:
        for code in sorted(set(grpc.StatusCode.__members__) - {"OK"}):
            for count in (0, 2):
                heard = Heard(pool, f"{code} {count}".encode())
                assert (*await heard.outcome(), heard.details) == (code, [b"m"] * count, text)


async def test_metadata_and_details_longer_than_a_frame(connected):
    async def repeat(request, context):
        await context.abort(grpc.StatusCode.INTERNAL, dict(context.invocation_metadata())["long"])

    value = random.Random(1).randbytes(20_000).hex()
    async with connected(repeat, max_metadata_size=1 << 20) as pool:
        heard = Heard(pool, metadata=[("long", value)])
        assert (await heard.status, heard.details) == ("INTERNAL", value)


async def test_calls_beyond_the_stream_limit_wait_their_turn(connected):
    async with connected(echo, max_concurrent_streams=2) as pool:
        await Heard(pool).status
        calls = [Heard(pool, b"%d" % number) for number in range(12)]
        calls.pop(7).call.cancel()
        assert {await heard.status for heard in calls} == {"OK"}


async def test_a_paused_call_pushes_back_and_a_cancelled_one_ends_on_the_server(connected):
    written, ended = [], []

    async def endless(request, context):
        try:
            for _ in range(int(request)):
                yield bytes(50_000)
                written.append(request)
        finally:
            ended.append(request)

    async with connected(endless) as pool:
        paused = Heard(pool, b"2000")
        paused.call.pause()
        await eventually(lambda: written)
        assert await Heard(pool, b"100").status == "OK"
        assert written.count(b"2000") < 500
        paused.call.cancel()
        await eventually(lambda: b"2000" in ended)
        assert not paused.ended.done()


async def test_a_listener_may_cancel_its_call_and_start_another(connected):
    class Fickle(Heard):
        def on_messages(self, payloads):
            self.call.cancel()
            successors.append(Heard(pool))

    successors = []
    async with connected(echo) as pool:
        fickle = Fickle(pool)
        await eventually(lambda: successors)
        assert await successors[0].status == "OK"
        assert (len(successors), fickle.ended.done()) == (1, False)


async def test_the_message_limit_is_exact_and_spares_other_calls(transport):
    async def sized(request, context):
        yield b"first"
        yield bytes(int(request))

    async with grpc_server(sized) as server, pool_to(server.address, transport) as pool:
        over, at = (Heard(pool, b"%d" % (MAX_MESSAGE_BYTES + extra)) for extra in (1, 0))
        assert await over.outcome() == ("RESOURCE_EXHAUSTED", [b"first"])
        assert from_status(await over.status, over.details).kind is ErrorKind.REJECTED
        assert (await at.status, len(at.messages[1])) == ("OK", MAX_MESSAGE_BYTES)


async def test_a_request_that_is_refused_while_it_uploads_spares_other_calls(connected):
    async with connected(echo, max_receive_message_length=1000) as pool:
        assert await Heard(pool, bytes(6 << 20)).status == "RESOURCE_EXHAUSTED"
        assert await Heard(pool).status == "OK"


@pytest.mark.parametrize("cut_after", [1, 9, 30, 150, 400, 20_000, 60_000])
async def test_a_cut_connection_gives_whole_messages_and_then_unavailable(transport, cut_after):
    request = random.Random(1).randbytes(40_000)
    async with (
        grpc_server(echo) as server,
        rough_proxy(server.address, cut_after) as address,
        pool_to(address, transport) as pool,
    ):
        code, messages = await Heard(pool, request).outcome()
        assert (code, messages) == ("UNAVAILABLE", pieces_of(request)[: len(messages)])


async def test_a_server_that_stops_gracefully_finishes_its_calls(transport):
    go_on = asyncio.Event()

    async def slow(request, context):
        yield b"before"
        await go_on.wait()
        yield b"after"

    async with grpc_server(slow) as server, pool_to(server.address, transport) as pool:
        heard = Heard(pool)
        await eventually(lambda: heard.messages)
        stopping = asyncio.create_task(server.stop(60))
        while (
            await asyncio.wait([(late := Heard(pool)).ended], timeout=0.2) and not late.ended.done()
        ):
            late.call.cancel()
        go_on.set()
        assert await heard.outcome() == ("OK", [b"before", b"after"])
        await stopping
        assert await Heard(pool).status == "UNAVAILABLE"


async def test_a_burst_that_the_server_turns_away_is_served_once_each(transport):
    served = []

    async def note(request, context):
        served.append(request)
        yield request

    limits = {"server.max_pending_requests": 20, "server.max_pending_requests_hard_limit": 30}
    async with grpc_server(note, **limits) as server, pool_to(server.address, transport) as pool:
        await pool.connect()
        requests = [b"%03d" % number for number in range(200)]
        calls = [Heard(pool, request) for request in requests]
        assert [await heard.outcome() for heard in calls] == [("OK", [r]) for r in requests]
        assert sorted(served) == requests


@pytest.mark.parametrize(("messages", "attempts"), [(0, 3), (1, 1)])
async def test_only_a_call_with_no_answer_is_sent_again(transport, monkeypatch, messages, attempts):
    monkeypatch.setattr(pool_module, "RESEND_AFTER_SECS", (0.001, 0.001))
    served = []

    async def turn_away(request, context):
        served.append(request)
        for _ in range(messages):
            yield b""
        await context.abort(grpc.StatusCode.CANCELLED, "CANCELLED")

    async with grpc_server(turn_away) as server, pool_to(server.address, transport) as pool:
        assert (await Heard(pool).status, len(served)) == ("CANCELLED", attempts)


async def test_a_closed_pool_sends_nothing_again(transport, caplog):
    async def turn_away(request, context):
        await context.abort(grpc.StatusCode.CANCELLED, "CANCELLED")

    async with grpc_server(turn_away) as server, pool_to(server.address, transport) as pool:
        heard = Heard(pool)
        await eventually(lambda: "sending it again" in caplog.text and pool.loads == [0])
        await pool.close()
        assert await heard.status == "UNAVAILABLE"


async def test_calls_to_a_failing_port_share_their_attempts(transport):
    attempts = []

    async def hang_up(reader, writer):
        attempts.append(time.monotonic())

    async with listening(hang_up) as address, pool_to(address, transport) as pool:
        while len(attempts) < 3:
            assert await Heard(pool).status == "UNAVAILABLE"
    assert attempts[2] - attempts[0] > 0.1


async def test_a_unix_socket(transport, tmp_path):
    address = f"unix:{tmp_path}/engine"
    async with grpc_server(echo, address), pool_to(address, transport) as pool:
        assert await Heard(pool).status == "OK"


@pytest.mark.parametrize("greeting", [b"", b"HTTP/1.1 400 Bad Request\r\n\r\n"])
async def test_a_peer_that_is_silent_or_speaks_something_else(transport, greeting):
    async def serve(reader, writer):
        writer.write(greeting)
        await reader.read()

    async with listening(serve) as address, pool_to(address, transport, 1, 0.3) as pool:
        assert await Heard(pool).status == "UNAVAILABLE"
