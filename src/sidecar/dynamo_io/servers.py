"""Which servers Dynamo's runtime uses, and whether they can be reached.

Workaround, to 1.7: the runtime does not say, and waits for them with the interpreter locked.
"""

import asyncio
import json
import os
from contextlib import closing, suppress
from typing import NamedTuple
from urllib.parse import urlsplit

from sidecar.common import REPLY_SECS, SidecarError
from sidecar.common.network import Address

# A server counts as gone only after two tries.
_TIMEOUT_SECS = REPLY_SECS / 2
_DEFAULT_LEASE_SECS = 30
_FAILURES = (OSError, ValueError, asyncio.TimeoutError)
# The variables that bound the runtime's wait for its servers.
CONNECT_TIMEOUT_VARIABLES = (
    "ETCD_STARTUP_CONNECT_TIMEOUT_SECONDS",
    "NATS_STARTUP_CONNECT_TIMEOUT_SECONDS",
)
# Dynamo advertises the machine's outside address unless each of these says otherwise.
ON_LOOPBACK = {
    f"DYN_{name}_HOST": "127.0.0.1"
    for name in ("TCP_RPC", "TCP_RESPONSE_STREAM", "EVENT_PLANE", "SYSTEM")
}
# Each variable's default in Dynamo.
_DEFAULT_PORTS = {"ETCD_ENDPOINTS": 2379, "NATS_SERVER": 4222}


def broker_variables(publish_to: str, subscribe_to: str) -> dict[str, str]:
    """Workaround, to 1.7: without a broker, each ZMQ publisher listens on every interface, whatever
    DYN_EVENT_PLANE_HOST says. tests/e2e/test_up.py holds it to that."""
    return {"DYN_ZMQ_BROKER_URL": f"xsub={publish_to},xpub={subscribe_to}"}


class Planes(NamedTuple):
    """Named as the runtime takes them. None leaves the choice to Dynamo."""

    discovery_backend: str
    request_plane: str
    event_plane: str | None = None
    response_plane: str | None = None

    @property
    def use_nats(self) -> bool:
        return "nats" in (self.request_plane, self.event_plane)


def _parse(urls: list[str], default_port: int) -> list[Address]:
    """Only hosts and ports, since a URL may hold a password. Dynamo reports a malformed one."""
    addresses = []
    for url in map(str.strip, urls):
        with suppress(ValueError):
            parts = urlsplit(url if "://" in url else f"//{url}")
            if parts.hostname:
                addresses.append(Address(parts.hostname, parts.port or default_port))
    return addresses


def _configured(variable: str, urls: str | None = None) -> list[Address]:
    urls = urls or os.environ.get(variable) or "localhost"
    return _parse(urls.split(","), _DEFAULT_PORTS[variable])


def addresses_in(variable: str) -> str:
    return ", ".join(map(str, _configured(variable)))


def least_lease_left() -> float:
    """The seconds that a worker has once it is cut off. Dynamo renews a lease half-way."""
    lease = os.environ.get("ETCD_LEASE_TTL", "")
    return (int(lease) if lease.isdigit() else _DEFAULT_LEASE_SECS) / 2


def ports_in(variable: str) -> set[int]:
    """Those that tell a connection to that server from any other."""
    return {address.port for address in _configured(variable)} - {80, 443}


def _unreachable(name: str, variable: str) -> SidecarError:
    cause = f"{name} cannot be reached at {addresses_in(variable)}"
    return SidecarError(cause, f"check that it runs, and {variable}")


async def _connect(address: Address) -> tuple[asyncio.StreamReader, asyncio.StreamWriter] | None:
    with suppress(*_FAILURES):
        connecting = asyncio.open_connection(address.host, address.port)
        return await asyncio.wait_for(connecting, _TIMEOUT_SECS)
    return None


async def any_reachable(variable: str, urls: str | None = None) -> bool:
    """`urls` stand in for the variable's value."""
    accepted = await asyncio.gather(*map(_connect, _configured(variable, urls)))
    for _, writer in filter(None, accepted):
        writer.close()
    return any(accepted) or not accepted


async def unreachable_server(planes: Planes) -> SidecarError | None:
    """Why the runtime could not be opened now."""
    needed = {}
    if planes.discovery_backend == "etcd":
        needed["etcd"] = "ETCD_ENDPOINTS"
    if planes.use_nats or os.environ.get("NATS_SERVER"):
        needed["NATS"] = "NATS_SERVER"
    for name, variable in needed.items():
        if not await any_reachable(variable):
            return _unreachable(name, variable)
    return None


class NatsCheck:
    """Looks for the greeting of any server that Dynamo's client could use."""

    def __init__(self) -> None:
        self._configured = _configured("NATS_SERVER")
        # A cluster tells its clients of its other members, and they fail over to those.
        self._cluster: list[Address] = []
        self._greets = False

    async def problem(self) -> str | None:
        servers = dict.fromkeys([*self._configured, *self._cluster])
        if not servers or any(await asyncio.gather(*map(self._answers, servers))):
            return None
        return str(_unreachable("NATS", "NATS_SERVER"))

    async def _answers(self, address: Address) -> bool:
        if not (connection := await _connect(address)):
            return False
        reader, writer = connection
        with closing(writer), suppress(*_FAILURES):
            greeting = await asyncio.wait_for(reader.readline(), _TIMEOUT_SECS)
            match json.loads(greeting.removeprefix(b"INFO ")):
                case {"connect_urls": list(members)}:
                    self._cluster = _parse(list(map(str, members)), address.port) or self._cluster
            self._greets = True
            return True
        # A server that wants the TLS handshake first never greets us.
        return not self._greets
