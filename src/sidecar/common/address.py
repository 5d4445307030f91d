"""Where servers listen: an engine for calls and for KV events, and ours on a spare port."""

import ipaddress
import re
import socket
from dataclasses import dataclass, replace

_TCP = re.compile(r"tcp://(?:\[(?P<ipv6>[\w:.%]+)\]|(?P<name>\*|[\w.-]+)):(?P<port>[0-9]{1,5})")
_WILDCARDS = ("*", "0.0.0.0", "::")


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
