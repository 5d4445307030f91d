import asyncio
from types import SimpleNamespace

import pytest

from sidecar.worker.health.states import EngineHealth, Health
from sidecar.worker.probes import HttpRequest, Probes, serve_http


@pytest.mark.parametrize(
    ("method", "peer", "status"),
    [
        ("POST", "127.0.0.1", 200),
        ("POST", "::1", 200),
        ("POST", "::ffff:127.0.0.1", 200),
        ("POST", "10.0.0.7", 403),
        ("POST", "::ffff:10.0.0.7", 403),
        ("GET", "127.0.0.1", 405),
    ],
)
async def test_only_a_post_from_loopback_drains(method, peer, status):
    drained = []

    async def drain():
        drained.append(True)

    shutdown = SimpleNamespace(health=Health(EngineHealth(1, 1, 1), print), request_and_wait=drain)
    probes = Probes(SimpleNamespace(remote_status=True), shutdown, lambda: None)
    assert (await probes.answer(HttpRequest(method, "/drain", peer)))[0] == status
    assert bool(drained) == (status == 200)


@pytest.mark.parametrize(
    ("sent", "reply"),
    [
        (b"GET /a?b HTTP/1.1\r\n\r\n", b'{"path": "/a"}\n'),
        (b"HEAD /a HTTP/1.1\r\n\r\n", b"\r\n\r\n"),
        (b"nonsense\r\n\r\n", b'bytes"}\n'),
        (b"GET /" + b"a" * 20000, b'bytes"}\n'),
    ],
    ids=["get", "head", "nonsense", "too long"],
)
async def test_the_http_server(sent, reply):
    async def answer(request):
        return 200, {"path": request.path}

    async with await serve_http("127.0.0.1", 0, answer) as server:
        reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
        writer.write(sent)
        assert (await reader.read()).endswith(reply)
        writer.close()


async def test_another_host_gets_only_the_probes_unless_the_operator_opens_more(sim):
    async def ask(worker, path):
        return await worker.process.answer_probe(
            HttpRequest("GET", path, "10.0.0.7", "", "10.0.0.8")
        )

    closed = await sim.worker()
    opened = await sim.worker(sidecar={"remote_status": True})
    for path in ("/status", "/requests"):
        assert [(await ask(worker, path))[0] for worker in (closed, opened)] == [403, 200]
    for path in ("/live", "/ready", "/engine/live", "/engine/ready"):
        status, fields = await ask(closed, path)
        assert (status, fields.keys() - {"state", "stuck_secs"}) == (200, set())
