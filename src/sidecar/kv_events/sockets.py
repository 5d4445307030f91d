"""The engine's two ZMQ sockets for one rank: the live stream and the replay."""

import asyncio
from collections.abc import AsyncGenerator, Callable

import zmq
from zmq.asyncio import Context, Poller, Socket

from sidecar.kv_events.feed import Source, ZmqAddress
from sidecar.kv_events.sequence import Batch

# ZMQ drops the connection on a larger one, which leaves a gap.
MAX_BATCH_BYTES = 64 << 20
# Past this, ZMQ drops live batches at the engine, and the gap is repaired like any other.
_MAX_WAITING_BATCHES = 10_000
_CONNECT_MS = 3000
_REPLAY_SILENCE_MS = 2000
_END_OF_REPLAY = b"\xff" * 8
_ENDINGS = zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED


class Disconnected(Exception):
    pass


def _open(context: Context, kind: int, address: ZmqAddress, ipv6: bool) -> Socket:
    socket = context.socket(kind)
    socket.linger, socket.ipv6 = 0, ipv6 or ":" in address.host
    socket.rcvhwm, socket.maxmsgsize = _MAX_WAITING_BATCHES, MAX_BATCH_BYTES
    # One socket must never span two engines, so we do the reconnecting.
    socket.reconnect_ivl = -1
    # Without these, a host that vanishes would look like an idle one.
    socket.tcp_keepalive, socket.tcp_keepalive_idle = 1, 10
    socket.tcp_keepalive_intvl, socket.tcp_keepalive_cnt = 5, 3
    return socket


def _batch_of(frames: list[bytes]) -> Batch | None:
    if len(frames) != 3 or len(frames[1]) != 8 or frames[1][0] >= 0x80:
        return None
    return Batch(int.from_bytes(frames[1], "big"), frames[2])


class Link:
    """One connection to a source. `ipv6` says which of a host name's addresses to use."""

    def __init__(
        self, context: Context, source: Source, on_malformed: Callable[[], None], *, ipv6: bool
    ) -> None:
        self._context, self._source, self._on_malformed = context, source, on_malformed
        self._ipv6 = ipv6
        self._live = _open(context, zmq.SUB, source.live, ipv6)
        self._news = self._live.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED | _ENDINGS)
        self._poller = Poller()
        for socket in (self._live, self._news):
            self._poller.register(socket, zmq.POLLIN)

    async def connect(self) -> None:
        self._live.subscribe(self._source.topic.encode())
        self._live.connect(str(self._source.live))
        if not await self._news.poll(_CONNECT_MS):
            raise Disconnected
        event = (await self._news.recv_multipart())[0]
        if int.from_bytes(event[:2], "little") != zmq.EVENT_HANDSHAKE_SUCCEEDED:
            raise Disconnected

    async def next_batch(self, patience_secs: float) -> Batch | None:
        """None after a silence. What arrived before a disconnection is read first."""
        while ready := dict(await self._poller.poll(int(patience_secs * 1000))):
            if self._live not in ready:
                raise Disconnected
            # A full queue would otherwise keep tokens waiting.
            await asyncio.sleep(0)
            if batch := _batch_of(await self._live.recv_multipart()):
                return batch
            self._on_malformed()
        return None

    async def replay(self, start: int, *, unless_live: bool) -> AsyncGenerator[Batch, None]:
        """Ends early when the engine is silent. A new socket keeps late replies out of the next."""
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
                yield batch

    async def _live_speaks_before(self, replay: Socket) -> bool:
        poller = Poller()
        for socket in (self._live, self._news, replay):
            poller.register(socket, zmq.POLLIN)
        return list(dict(await poller.poll(_REPLAY_SILENCE_MS))) != [replay]

    def close(self) -> None:
        self._live.disable_monitor()
        self._news.close(linger=0)
        self._live.close()
