"""The engine's two ZMQ sockets for one rank: the live stream and the replay.

Both are read at once, since what we leave unread piles up in the engine's memory instead. Messages
then wait here, bounded in bytes, where ZMQ could bound only their number.
"""

import asyncio
import logging
from collections import deque
from collections.abc import AsyncGenerator, Callable
from contextlib import closing, suppress
from operator import attrgetter

import zmq
from zmq.asyncio import Context, Poller, Socket

from sidecar.common import POLL_SECS, REPLY_SECS, SidecarError
from sidecar.common.network import ZmqAddress
from sidecar.common.tasks import spawn
from sidecar.worker.kv_events.batch import Batch
from sidecar.worker.kv_events.sources import Source
from sidecar.worker.memory import MemoryBudget

logger = logging.getLogger(__name__)

# Of all ranks together. Relaying the most takes about twenty seconds. The least may wait even when
# the sidecar's memory is short.
MAX_BYTES = 256 << 20
_LEAST_BYTES = 16 << 20
# What ZMQ itself may hold for one socket, outside the budget.
_ZMQ_QUEUE_LENGTH = 2
_READS_PER_TURN = 8
_BYTES_PER_MESSAGE = 256

Message = list[bytes]
# ZMQ drops the connection on a larger one, and only the next batch would show the loss. The engine
# puts at most 50,000 blocks into a batch, which stays far below this.
_MAX_MESSAGE_BYTES = 1 << 30
# A second connection costs little, and loses no batch.
RENEW_AFTER_SECS = 12
_END_OF_REPLAY = b"\xff" * 8
_ENDINGS = zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED


def _size(message: Message) -> int:
    return _BYTES_PER_MESSAGE + sum(map(len, message))


class Backlog:
    """One engine's inboxes, on the event loop."""

    def __init__(self, budget: MemoryBudget | None = None) -> None:
        self._budget = budget or MemoryBudget()
        self.size = 0
        self.inboxes: set[Inbox] = set()

    def add(self, change: int) -> None:
        self.size += change
        self._budget.shares["KV events"] = self.size

    def trim(self) -> None:
        is_short = self._budget.used > self._budget.for_large_work
        if self.size > (_LEAST_BYTES if is_short else MAX_BYTES):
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
                for _ in range(_READS_PER_TURN):
                    message = await socket.recv_multipart(zmq.NOBLOCK)
                    self._messages.append(self._counted(message, 1))
                    self._tell()
                    self._backlog.trim()
            await asyncio.sleep(0)

    def _counted(self, message: Message, sign: int) -> Message:
        self.size += (change := sign * _size(message))
        self._backlog.add(change)
        return message

    def _tell(self, _: object = None) -> None:
        if not self._news.done():
            self._news.set_result(None)


class Disconnected(SidecarError):
    pass


def _open(context: Context, kind: int, address: ZmqAddress, ipv6: bool) -> Socket:
    socket = context.socket(kind)
    socket.linger = 0
    socket.ipv6 = ipv6 or ":" in address.host
    socket.rcvhwm = _ZMQ_QUEUE_LENGTH
    socket.maxmsgsize = _MAX_MESSAGE_BYTES
    # One socket must never span two engines, so we do the reconnecting.
    socket.reconnect_ivl = -1
    # Without these, a host that vanishes would look like an idle one.
    socket.tcp_keepalive = 1
    socket.tcp_keepalive_idle = 10
    socket.tcp_keepalive_intvl = 5
    socket.tcp_keepalive_cnt = 3
    return socket


def _batch_of(frames: list[bytes]) -> Batch | None:
    if len(frames) != 3 or len(frames[1]) != 8 or frames[1][0] >= 0x80:
        return None
    return Batch(int.from_bytes(frames[1], "big"), frames[2])


class _Subscription:
    """One connection to the live socket, and the news of its handshake and its end."""

    def __init__(self, context: Context, source: Source, ipv6: bool) -> None:
        self._source = source
        self.live = _open(context, zmq.SUB, source.live, ipv6)
        try:
            self.monitor = self.live.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED | _ENDINGS)
        except zmq.ZMQError:
            self.live.close()
            raise
        self._inbox: Inbox | None = None

    @property
    def inbox(self) -> Inbox:
        assert self._inbox
        return self._inbox

    async def connect(self, backlog: Backlog) -> None:
        self.live.subscribe(self._source.topic.encode())
        self.live.connect(str(self._source.live))
        if not await self.monitor.poll(REPLY_SECS * 1000):
            raise Disconnected
        event = (await self.monitor.recv_multipart())[0]
        if int.from_bytes(event[:2], "little") != zmq.EVENT_HANDSHAKE_SUCCEEDED:
            raise Disconnected
        self._inbox = Inbox(backlog, self.live, self.monitor)

    def close(self) -> None:
        if self._inbox:
            self._inbox.close()
        self.live.disable_monitor()
        self.monitor.close(linger=0)
        self.live.close()


class SourceSockets:
    """The way to one source. `ipv6` says which of a host name's addresses to use."""

    def __init__(
        self,
        context: Context,
        backlog: Backlog,
        source: Source,
        on_malformed: Callable[[], None],
        *,
        ipv6: bool,
    ) -> None:
        self._context = context
        self._backlog = backlog
        self._source = source
        self._on_malformed = on_malformed
        self._ipv6 = ipv6
        self._subscription = _Subscription(context, source, ipv6)
        self._silent_secs = 0.0
        self._replay_was_ahead = False

    async def connect(self) -> None:
        await self._subscription.connect(self._backlog)

    async def next_batch(self, patience_secs: float) -> Batch | None:
        """None after a silence. What arrived before a disconnection is read first."""
        inbox = self._subscription.inbox
        while await inbox.has_news_within(patience_secs):
            if (message := inbox.take()) is None:
                raise Disconnected
            self._silent_secs = 0.0
            self._replay_was_ahead = False
            if batch := _batch_of(message):
                return batch
            self._on_malformed()
        self._silent_secs += patience_secs
        # Without a replay socket, nothing tells an idle engine from a dead connection.
        suspect = self._replay_was_ahead or self._source.replay is None
        if suspect and self._silent_secs >= RENEW_AFTER_SECS:
            await self._renew()
        return None

    async def _renew(self) -> None:
        """Both connections are open for a moment, so that no batch falls between them.

        ZMQ's own heartbeats will not do: with a full queue they abort the process (libzmq 4.3.5).
        """
        self._silent_secs = 0.0
        self._replay_was_ahead = False
        spare = _Subscription(self._context, self._source, self._ipv6)
        try:
            await spare.connect(self._backlog)
            if not await self._subscription.inbox.has_news_within(POLL_SECS):
                self._subscription, spare = spare, self._subscription
        finally:
            spare.close()

    async def replay(self, start: int, *, unless_live: bool) -> AsyncGenerator[Batch, None]:
        """Ends early when the engine is silent or, with `unless_live`, if a live batch comes
        first. A new socket keeps late replies out of the next."""
        if (address := self._source.replay) is None:
            return
        with _open(self._context, zmq.DEALER, address, self._ipv6) as socket:
            socket.connect(str(address))
            try:
                await socket.send_multipart([b"", start.to_bytes(8, "big")], zmq.NOBLOCK)
            except zmq.Again:
                return
            with closing(Inbox(self._backlog, socket)) as replies:
                if unless_live and await self._live_speaks_before(replies):
                    return
                patience: float = REPLY_SECS
                while await replies.has_news_within(patience) and (message := replies.take()):
                    # The engine sends all in one go, and drops what does not fit its queue, the
                    # end marker too. A reply that was only slow is asked for again.
                    patience = POLL_SECS
                    if message[2:3] == [_END_OF_REPLAY]:
                        return
                    if (batch := _batch_of(message[1:])) is None:
                        self._on_malformed()
                        return
                    self._replay_was_ahead = True
                    yield batch

    async def _live_speaks_before(self, replies: Inbox) -> bool:
        either = [self._subscription.inbox.news, replies.news]
        done, _ = await asyncio.wait(either, timeout=REPLY_SECS, return_when="FIRST_COMPLETED")
        return done != {either[1]}

    def close(self) -> None:
        self._subscription.close()
