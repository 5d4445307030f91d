"""The engine's two ZMQ sockets for one rank: the live stream and the replay."""

import asyncio
from collections.abc import AsyncGenerator, Callable

import zmq
from zmq.asyncio import Context, Poller, Socket

from sidecar.common import SidecarError
from sidecar.common.address import ZmqAddress
from sidecar.kv_events.sequence import Batch
from sidecar.openengine.settings import Source

# ZMQ drops the connection on a larger one, and only the next batch would show the loss. The engine
# puts at most 50,000 blocks into a batch, which stays far below this.
_MAX_MESSAGE_BYTES = 1 << 30
# Past this, ZMQ drops live batches at the engine, and the gap is repaired like any other.
_MAX_WAITING_BATCHES = 10_000
RENEW_AFTER_SECS = 12
_OVERLAP_MS = 500
_CONNECT_MS = 3000
_REPLAY_SILENCE_MS = 2000
_END_OF_REPLAY = b"\xff" * 8
_ENDINGS = zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED


class Disconnected(SidecarError):
    pass


def _open(context: Context, kind: int, address: ZmqAddress, ipv6: bool) -> Socket:
    socket = context.socket(kind)
    socket.linger = 0
    socket.ipv6 = ipv6 or ":" in address.host
    socket.rcvhwm = _MAX_WAITING_BATCHES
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
        self.poller = Poller()
        for socket in (self.live, self.monitor):
            self.poller.register(socket, zmq.POLLIN)

    async def connect(self) -> None:
        self.live.subscribe(self._source.topic.encode())
        self.live.connect(str(self._source.live))
        if not await self.monitor.poll(_CONNECT_MS):
            raise Disconnected
        event = (await self.monitor.recv_multipart())[0]
        if int.from_bytes(event[:2], "little") != zmq.EVENT_HANDSHAKE_SUCCEEDED:
            raise Disconnected

    def close(self) -> None:
        self.live.disable_monitor()
        self.monitor.close(linger=0)
        self.live.close()


class Link:
    """The way to one source. `ipv6` says which of a host name's addresses to use."""

    def __init__(
        self, context: Context, source: Source, on_malformed: Callable[[], None], *, ipv6: bool
    ) -> None:
        self._context = context
        self._source = source
        self._on_malformed = on_malformed
        self._ipv6 = ipv6
        self._subscription = _Subscription(context, source, ipv6)
        self._silent_secs = 0.0
        self._replay_was_ahead = False

    async def connect(self) -> None:
        await self._subscription.connect()

    async def next_batch(self, patience_secs: float) -> Batch | None:
        """None after a silence. What arrived before a disconnection is read first."""
        live = self._subscription.live
        while ready := dict(await self._subscription.poller.poll(int(patience_secs * 1000))):
            if live not in ready:
                raise Disconnected
            self._silent_secs = 0.0
            self._replay_was_ahead = False
            # A full queue would otherwise keep tokens waiting.
            await asyncio.sleep(0)
            if batch := _batch_of(await live.recv_multipart()):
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
            await spare.connect()
            if not await self._subscription.poller.poll(_OVERLAP_MS):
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
            if unless_live and await self._live_speaks_before(socket):
                return
            while await socket.poll(_REPLAY_SILENCE_MS):
                await asyncio.sleep(0)
                frames = (await socket.recv_multipart())[1:]
                if frames[1:2] == [_END_OF_REPLAY]:
                    return
                if (batch := _batch_of(frames)) is None:
                    self._on_malformed()
                    return
                self._replay_was_ahead = True
                yield batch

    async def _live_speaks_before(self, replay: Socket) -> bool:
        poller = Poller()
        for socket in (self._subscription.live, self._subscription.monitor, replay):
            poller.register(socket, zmq.POLLIN)
        return list(dict(await poller.poll(_REPLAY_SILENCE_MS))) != [replay]

    def close(self) -> None:
        self._subscription.close()
