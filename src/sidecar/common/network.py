"""Addresses, spare ports, and small HTTP requests to our own processes.

Those follow neither proxy variables nor redirects.
"""

import ipaddress
import json
import re
import socket
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any
from urllib.parse import urlsplit

from sidecar.common import SidecarError, printable

_TCP = re.compile(r"tcp://(?:\[(?P<ipv6>[\w:.%]+)\]|(?P<name>\*|[\w.-]+)):(?P<port>[0-9]{1,5})")
_WILDCARDS = ("*", "0.0.0.0", "::")
MAX_BYTES = 4 << 20


@dataclass(frozen=True)
class Address:
    host: str = ""
    port: int = 0
    socket_path: str = ""

    def __str__(self) -> str:
        if self.socket_path:
            return f"unix:{self.socket_path}"
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True)
class ZmqAddress:
    host: str = ""
    port: int = 0
    ipc_path: str = ""

    @classmethod
    def parse(cls, text: str) -> "ZmqAddress":
        if text.startswith("inproc://"):
            raise ValueError("inproc:// cannot be reached from another process; use tcp://")
        if re.fullmatch(r"ipc://[ -~]{1,100}", text):
            return cls(ipc_path=text.removeprefix("ipc://"))
        parts = _TCP.fullmatch(text) if text.isascii() else None
        if not parts or not 0 < int(parts["port"]) <= 65535:
            raise ValueError("use tcp://HOST:PORT, tcp://*:PORT or ipc://PATH")
        host = parts["name"] or str(ipaddress.IPv6Address(parts["ipv6"]))
        return cls(host, int(parts["port"]))

    def of_rank(self, rank: int, host: str) -> "ZmqAddress":
        """Where `rank` binds when this is the base. `host` replaces only a wildcard."""
        if self.ipc_path:
            return replace(self, ipc_path=f"{self.ipc_path}_dp{rank}") if rank else self
        if self.port + rank > 65535:
            raise ValueError(f"rank {rank} of {self} would be past port 65535; use a lower port")
        return ZmqAddress(host if self.is_wildcard else self.host, self.port + rank)

    @property
    def is_wildcard(self) -> bool:
        return self.host in _WILDCARDS

    def __str__(self) -> str:
        if self.ipc_path:
            return f"ipc://{self.ipc_path}"
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"tcp://{host}:{self.port}"


def reusing_socket(host: str) -> socket.socket:
    """One that can bind just what a server on that host could."""
    probe = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    return probe


def reserve_port(host: str = "127.0.0.1") -> int:
    """A port that the kernel gives to nobody else for as long as this process runs.

    A server can still bind it by its number, with SO_REUSEADDR, since this socket never listens.
    """
    holder = reusing_socket(host)
    holder.bind((host, 0))
    port: int = holder.getsockname()[1]
    holder.detach()
    return port


class FetchFailed(SidecarError):
    def __init__(self, reason: object, status: int | None = None) -> None:
        super().__init__(printable(reason))
        self.status = status


def fetch(url: str, body: dict[str, Any] | None = None, timeout: float = 2) -> bytes:
    """The reply to a GET or, with a body, to a POST."""
    parts = urlsplit(url)
    target = parts._replace(scheme="", netloc="").geturl() or "/"
    connect = HTTPSConnection if parts.scheme == "https" else HTTPConnection
    try:
        with closing(connect(parts.netloc, timeout=timeout)) as connection:
            if body is None:
                connection.request("GET", target)
            else:
                headers = {"content-type": "application/json"}
                connection.request("POST", target, json.dumps(body), headers)
            reply = connection.getresponse()
            content = reply.read(MAX_BYTES + 1)
    except (OSError, HTTPException, ValueError) as error:
        raise FetchFailed(error) from None
    if reply.status != 200:
        message = reply.reason
        with suppress(FetchFailed):
            message = _object_in(content).get("message", message)
        raise FetchFailed(f"HTTP {reply.status}: {message}", reply.status)
    if len(content) > MAX_BYTES:
        raise FetchFailed(f"more than {MAX_BYTES} bytes")
    return content


def fetch_json(url: str, body: dict[str, Any] | None = None, timeout: float = 2) -> dict[str, Any]:
    return _object_in(fetch(url, body, timeout))


def _object_in(content: bytes) -> dict[str, Any]:
    try:
        return dict(json.loads(content))
    except (TypeError, ValueError, RecursionError):
        raise FetchFailed("the reply is not a JSON object") from None
