"""The routes of --probe-port, and just enough HTTP for them: one request for each connection.

They run on the event loop on purpose: if that is stuck, liveness should fail.
"""

import asyncio
import ipaddress
import json
import re
import time
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from http import HTTPStatus
from urllib.parse import parse_qsl

from sidecar.common import REPLY_SECS, SidecarError
from sidecar.worker.config import Config
from sidecar.worker.health.shutdown import Shutdown
from sidecar.worker.health.states import Check, State
from sidecar.worker.serving import Worker, initial_status

_MAX_HEAD_BYTES = 16384

HttpResponse = tuple[int, dict[str, object]]


@dataclass(frozen=True)
class HttpRequest:
    method: str
    path: str
    peer: str
    query: str = ""
    # The address of ours that it came to.
    host: str = ""

    @property
    def from_loopback(self) -> bool:
        address = ipaddress.ip_address(self.peer)
        return (getattr(address, "ipv4_mapped", None) or address).is_loopback


async def _read(reader: asyncio.StreamReader, peer: str, host: str) -> HttpRequest | None:
    try:
        head = await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), REPLY_SECS)
        method, target, _ = head.decode("latin-1").split(" ", 2)
    except (ValueError, EOFError, asyncio.LimitOverrunError, asyncio.TimeoutError):
        return None
    path, _, query = target.partition("?")
    return HttpRequest(method, path, peer, query, host)


async def serve_http(
    host: str, port: int, answer: Callable[[HttpRequest], Awaitable[HttpResponse]]
) -> asyncio.AbstractServer:
    async def converse(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError):
            peer = writer.get_extra_info("peername")
            own = writer.get_extra_info("sockname")
            request = await _read(reader, peer[0], own[0]) if peer else None
            unreadable = {"error": f"send an HTTP request of at most {_MAX_HEAD_BYTES} bytes"}
            status, fields = await answer(request) if request else (400, unreadable)
            body = json.dumps(fields, default=str).encode() + b"\n"
            head = (
                f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nconnection: close\r\n"
                f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
            )
            if not writer.is_closing():
                writer.write(
                    head.encode() + (b"" if request and request.method == "HEAD" else body)
                )

    return await asyncio.start_server(converse, host, port, limit=_MAX_HEAD_BYTES)


class Probes:
    """Answers from the state that others keep. It owns only its server."""

    def __init__(self, config: Config, shutdown: Shutdown, service: Callable[[], object]) -> None:
        """`service` gives the Worker, once there is one."""
        self._config = config
        self._shutdown = shutdown
        self._service = service
        self._usable_since: float | None = None

    async def start(self) -> None:
        config = self._config
        if config.probe_port is None:
            return
        try:
            self._server = await serve_http(config.probe_host, config.probe_port, self.answer)
        except OSError as error:
            raise SidecarError(error, "choose another --probe-port or --probe-host") from error

    async def answer(self, request: HttpRequest) -> HttpResponse:
        is_trusted = (
            self._config.remote_status or request.from_loopback or request.peer == request.host
        )
        if not is_trusted and request.path in ("/status", "/requests"):
            return 403, {"error": "ask from the sidecar's own host, or pass it --remote-status"}
        status, fields = await self._answer(request)
        return status, {
            key: value for key, value in fields.items() if is_trusted or key != "reason"
        }

    async def _answer(self, request: HttpRequest) -> HttpResponse:
        health = self._shutdown.health
        worker = service if isinstance(service := self._service(), Worker) else None
        summary: dict[str, object] = {"state": health.state.value, "reason": health.reason}
        method = "GET" if request.method == "HEAD" else request.method
        match method, request.path:
            case "GET", "/live":
                return _status(health.passes(Check.RUNTIME)), summary
            case "GET", "/ready":
                after = dict(parse_qsl(request.query)).get("after")
                if after is not None and health.state is State.SERVING:
                    return self._ready_after(after, summary, worker)
                return _status(health.is_ready), summary
            case "GET", "/status" if health.engine:
                return 200, summary | (worker.status() if worker else initial_status(self._config))
            case "GET", "/status":
                return 200, summary
        if health.engine is None:
            return 404, {"error": "a relay-only sidecar has /live, /ready and /status"}
        match method, request.path:
            case "GET", "/requests":
                none: dict[str, object] = {"open_requests": 0, "open": [], "slowest": []}
                return 200, worker.requests.describe() if worker else none
            case "GET", "/engine/ready":
                return _status(health.passes(Check.ENGINE)), summary
            case "GET", "/engine/live":
                stuck_secs = health.engine.stuck_secs
                live = stuck_secs < self._config.engine_stuck_timeout_secs
                return _status(live), {**summary, "stuck_secs": round(stuck_secs, 1)}
            case "POST", "/drain" if request.from_loopback:
                await self._shutdown.request_and_wait()
                return 200, {"state": "drained"}
            case "POST", "/drain":
                return 403, {"error": "only a caller on loopback may drain; use an exec hook"}
            # The engine fetches media URLs for clients, so a GET from loopback proves nothing.
            case _, "/drain":
                return 405, {"error": "use POST"}
        routes = "GET /live, /ready, /engine/live, /engine/ready, /status or /requests"
        return 404, {"error": f"use {routes}, or POST /drain"}

    def _ready_after(
        self, seconds: str, summary: dict[str, object], worker: Worker | None
    ) -> HttpResponse:
        """Holds a rollout back once. No frontend tells a worker that it has loaded its card."""
        if not re.fullmatch("[0-9]{1,5}", seconds):
            return 400, {"error": "`after` must be a whole number of seconds, below 100000"}
        if self._usable_since is None:
            if worker and (awaited := worker.awaited()):
                return 503, {**summary, "reason": f"waiting for {awaited}"}
            self._usable_since = time.monotonic()
        if time.monotonic() < self._usable_since + int(seconds):
            return 503, {**summary, "reason": "giving the frontends time to load the model"}
        return 200, summary


def _status(passed: bool) -> int:
    return 200 if passed else 503
