"""The messages that wait for their relay, bounded in bytes. ZMQ can bound only their number.

They are read at once, since what we leave unread piles up in the engine's memory instead.
"""

import asyncio
import logging
from collections import deque
from contextlib import suppress
from operator import attrgetter

import zmq
from zmq.asyncio import Poller, Socket

from sidecar.common.tasks import spawn

logger = logging.getLogger(__name__)

# Of all ranks together. Relaying this much takes about twenty seconds.
MAX_BYTES = 256 << 20
# What ZMQ itself may hold for one socket, and what is read from that in one turn of the loop.
ZMQ_QUEUE_LENGTH = 8
_BYTES_PER_MESSAGE = 256

Message = list[bytes]


def _size(message: Message) -> int:
    return _BYTES_PER_MESSAGE + sum(map(len, message))


class Backlog:
    """One engine's inboxes, on the event loop."""

    def __init__(self) -> None:
        self.size = 0
        self.inboxes: set[Inbox] = set()

    def trim(self) -> None:
        if self.size > MAX_BYTES:
            logger.warning("KV events come faster than they can be relayed, so some are dropped")
            max(self.inboxes, key=attrgetter("size")).drop_half()


class Inbox:
    """Reads one socket, until it is closed or `monitor` has news of the connection's end."""

    def __init__(self, backlog: Backlog, socket: Socket, monitor: Socket | None = None) -> None:
        self.size = 0
        self._backlog = backlog
        self._messages: deque[Message] = deque()
        self._news: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._reading = spawn(self._read(socket, monitor))
        self._reading.add_done_callback(self._tell)
        backlog.inboxes.add(self)

    @property
    def news(self) -> "asyncio.Future[None]":
        """Done while there is a message, or the connection has ended."""
        if self._news.done() and not self._messages and not self._reading.done():
            self._news = asyncio.get_running_loop().create_future()
        return self._news

    async def has_news_within(self, seconds: float) -> bool:
        if self.news.done():
            # A long backlog would otherwise keep tokens waiting.
            await asyncio.sleep(0)
            return True
        return bool((await asyncio.wait([self.news], timeout=seconds))[0])

    def take(self) -> Message | None:
        """After news, None means that the connection has ended."""
        return self._counted(self._messages.popleft(), -1) if self._messages else None

    def drop_half(self) -> None:
        """The newest stays, so that it shows the gap, which is repaired like any other."""
        half = self.size // 2
        newest = self._messages.pop()
        while self._messages and self.size > half:
            self._counted(self._messages.pop(), -1)
        self._messages.append(newest)

    def close(self) -> None:
        self._reading.cancel()
        self._backlog.inboxes.discard(self)
        while self._messages:
            self.take()

    async def _read(self, socket: Socket, monitor: Socket | None) -> None:
        poller = Poller()
        for watched in filter(None, (socket, monitor)):
            poller.register(watched, zmq.POLLIN)
        # What arrived before a disconnection is read first.
        while socket in dict(await poller.poll()):
            with suppress(zmq.Again):
                for _ in range(ZMQ_QUEUE_LENGTH):
                    message = await socket.recv_multipart(zmq.NOBLOCK)
                    self._messages.append(self._counted(message, 1))
                    self._tell()
                    self._backlog.trim()
            await asyncio.sleep(0)

    def _counted(self, message: Message, sign: int) -> Message:
        self.size += (change := sign * _size(message))
        self._backlog.size += change
        return message

    def _tell(self, _: object = None) -> None:
        if not self._news.done():
            self._news.set_result(None)
