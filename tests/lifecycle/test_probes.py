import asyncio
from types import SimpleNamespace

import pytest

from sidecar.app.probes import Probes, Request, serve_http
from sidecar.lifecycle.engine_health import EngineHealth
from sidecar.lifecycle.health import Health, State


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

    probes = Probes(SimpleNamespace(), Health(EngineHealth(1, 1, 1), print), drain)
    assert (await probes.answer(Request(method, "/drain", peer)))[0] == status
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


async def test_ready_after_waits_once_for_the_other_leg_and_then_for_the_frontends(monkeypatch):
    async def ask(query="after=20"):
        status, body = await probes.answer(Request("GET", "/ready", "10.0.0.7", query))
        return status, body.get("reason")

    clock = SimpleNamespace(monotonic=lambda: 100)
    monkeypatch.setattr("sidecar.app.probes.time", clock)
    health = SimpleNamespace(state=State.SERVING, reason="fine")
    probes = Probes(SimpleNamespace(), health, None)
    probes.awaited = lambda: "a decode worker"
    assert [await ask(), await ask("")] == [(503, "waiting for a decode worker"), (200, "fine")]
    probes.awaited = lambda: None
    assert (await ask())[0] == 503
    clock.monotonic = lambda: 120
    probes.awaited = lambda: "a decode worker"
    assert [await ask(), (await ask("after=soon"))[0]] == [(200, "fine"), 400]
    health.state = State.DRAINING
    assert (await ask())[0] == 503
