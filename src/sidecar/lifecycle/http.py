"""Just enough HTTP for probes: one request for each connection, and a JSON reply.

It runs on the event loop on purpose: if that is stuck, liveness should fail.
"""

import asyncio
import ipaddress
import json
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from http import HTTPStatus

_MAX_HEAD_BYTES = 16384
_READ_SECS = 5

Reply = tuple[int, dict[str, object]]


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    peer: str

    @property
    def from_loopback(self) -> bool:
        address = ipaddress.ip_address(self.peer)
        return (getattr(address, "ipv4_mapped", None) or address).is_loopback


async def _read(reader: asyncio.StreamReader, peer: str) -> Request | None:
    try:
        head = await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), _READ_SECS)
        method, target, _ = head.decode("latin-1").split(" ", 2)
    except (ValueError, EOFError, asyncio.LimitOverrunError, asyncio.TimeoutError):
        return None
    return Request(method, target.partition("?")[0], peer)


async def serve_http(
    host: str, port: int, answer: Callable[[Request], Awaitable[Reply]]
) -> asyncio.AbstractServer:
    async def converse(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError):
            peer = writer.get_extra_info("peername")
            request = await _read(reader, peer[0]) if peer else None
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
