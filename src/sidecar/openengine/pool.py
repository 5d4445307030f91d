"""Spreads Generate calls over separate connections to one engine."""

import asyncio
from collections import deque
from collections.abc import Iterable
from operator import attrgetter

from sidecar.openengine.call import Call, Connection, Listener, Metadata

_load = attrgetter("open_calls")


class Pool:
    def __init__(self, connections: Iterable[Connection]) -> None:
        self._connections = deque(connections)

    def __repr__(self) -> str:
        return f"Pool(open_calls={self.loads})"

    @property
    def loads(self) -> list[int]:
        return [connection.open_calls for connection in self._connections]

    def generate(self, request: bytes, metadata: Metadata, listener: Listener) -> Call:
        # Ties take turns, since the engine may spread its own frontends by connection.
        self._connections.rotate()
        return min(self._connections, key=_load).generate(request, metadata, listener)

    async def connect(self) -> None:
        await asyncio.gather(*(connection.connect() for connection in self._connections))

    async def close(self) -> None:
        await asyncio.gather(*(connection.close() for connection in self._connections))
