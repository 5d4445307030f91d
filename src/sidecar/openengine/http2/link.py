"""One socket with a multiplexer on it: when to read it, to ping it, and to give up on it."""

import asyncio
import logging
from enum import Enum, auto
from typing import cast

from sidecar.common.network import Address
from sidecar.common.tasks import spawn
from sidecar.openengine import PING_INTERVAL_SECS
from sidecar.openengine.http2.multiplexer import Multiplexer

logger = logging.getLogger(__name__)

TICK_SECS = 0.5
_BUSY_SILENCE_SECS = 2
# Short, since it only sends new calls over another connection.
_RETIRE_AFTER_SECS = 2
# The loop's clock counts whole milliseconds, and rounds this down.
PAUSE_SECS = 0.002
MIN_STREAMS = 32
# Bodies wait while the socket is full, so only a peer that pings and never reads gets here.
_MAX_UNWRITTEN_BYTES = 256 << 20
# A read this long means that messages come faster than we pass them on.
_BEHIND_BYTES = 64 << 10
_NO_PING_REPLY = "the connection is silent, and a ping got no reply"


class Action(Enum):
    PING = auto()
    # Start no more calls here, since another connection may do better. Open ones go on.
    RETIRE = auto()
    CLOSE = auto()


class Keepalive:
    """Counts ticks and not time, so that a pause of our own is not held against the peer."""

    def __init__(self, ping_timeout_secs: float) -> None:
        self.received = False
        self._ping_timeout_secs = ping_timeout_secs
        self._silent_secs: float = 0
        self._secs_since_ping: float = PING_INTERVAL_SECS
        self._awaiting_reply = False

    def tick(self, *, has_calls: bool, has_new_data: bool) -> Action | None:
        self._silent_secs += TICK_SECS
        self._secs_since_ping += TICK_SECS
        if self.received:
            self.received = False
            self._awaiting_reply = False
            self._silent_secs = 0
        if self._awaiting_reply:
            if self._secs_since_ping >= self._ping_timeout_secs:
                return Action.CLOSE
            return Action.RETIRE if self._secs_since_ping == _RETIRE_AFTER_SECS else None
        too_silent = self._silent_secs >= (_BUSY_SILENCE_SECS if has_calls else PING_INTERVAL_SECS)
        may_ping = has_new_data or self._secs_since_ping >= PING_INTERVAL_SECS
        return Action.PING if too_silent and may_ping else None

    def pinged(self) -> None:
        self._awaiting_reply = True
        self._secs_since_ping = 0


class Pacer:
    """Spaces out the reads of busy connections, with one timer for all of them.

    The engine writes a step's messages one by one. Waking for each costs more than reading it, in
    the sidecar and in the engine, so with many streams we let a few gather.
    """

    def __init__(self) -> None:
        self._paused: list[asyncio.Transport] = []

    def pause(self, socket: asyncio.Transport) -> None:
        if not self._paused:
            asyncio.get_running_loop().call_later(PAUSE_SECS, self._resume)
        self._paused.append(socket)
        socket.pause_reading()

    def _resume(self) -> None:
        for socket in self._paused:
            if not socket.is_closing():
                socket.resume_reading()
        self._paused.clear()


class Link(asyncio.Protocol):
    """Streams can be opened at once. They wait for the server's first word, or fail with it."""

    def __init__(
        self,
        address: Address,
        connect_timeout_secs: float,
        ping_timeout_secs: float,
        delay_secs: float = 0,
        pacer: Pacer | None = None,
    ) -> None:
        self.multiplexer = Multiplexer()
        # The server's settings have come, or the attempt has failed.
        self.settled = asyncio.Event()
        self._socket: asyncio.Transport | None = None
        self._socket_full = False
        self._will_flush = False
        self._pacer = pacer
        self._keepalive = Keepalive(ping_timeout_secs)
        self._connecting = spawn(self._connect(address, connect_timeout_secs, delay_secs))

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._socket = cast(asyncio.Transport, transport)
        self.flush()

    def data_received(self, data: bytes) -> None:
        self._keepalive.received = True
        multiplexer = self.multiplexer
        for stream in multiplexer.receive(data):
            stream.on_event()
        if multiplexer.outbox.pieces or multiplexer.outbox.uploading or multiplexer.closing_reason:
            self.flush()
        is_busy = multiplexer.open_streams >= MIN_STREAMS
        # A prompt that is on its way out waits for the engine's window updates.
        if is_busy and self._pacer and self._socket and not multiplexer.outbox.uploading:
            self._pacer.pause(self._socket)
        elif len(data) >= _BEHIND_BYTES and self._socket:
            # The loop would read on, up to 32 times, before it answered a probe.
            self._socket.pause_reading()
            asyncio.get_running_loop().call_soon(self._resume_reading)

    def _resume_reading(self) -> None:
        if self._socket and not self._socket.is_closing():
            self._socket.resume_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        self._socket = None
        self.close(self.multiplexer.closing_reason or f"the connection ended: {exc or 'closed'}")

    def pause_writing(self) -> None:
        self._socket_full = True

    def resume_writing(self) -> None:
        self._socket_full = False
        # The transport is in the middle of a write.
        self.flush_soon()

    def flush(self) -> None:
        self._will_flush = False
        multiplexer = self.multiplexer
        if multiplexer.settings_received or multiplexer.closing_reason:
            self.settled.set()
        if not (socket := self._socket):
            return
        while not socket.is_closing() and (
            data := multiplexer.outbox.take(with_bodies=not self._socket_full)
        ):
            socket.write(data)
        if multiplexer.closed or socket.get_write_buffer_size() > _MAX_UNWRITTEN_BYTES:
            socket.abort()

    def flush_soon(self) -> None:
        """One write for all the calls of this turn of the loop."""
        if not self._will_flush:
            self._will_flush = True
            asyncio.get_running_loop().call_soon(self.flush)

    def ping(self) -> None:
        self._keepalive.pinged()
        self.multiplexer.ping()
        self.flush()

    def close(self, reason: str) -> None:
        changed = self.multiplexer.lose(reason)
        self._connecting.cancel()
        self.flush()
        for stream in changed:
            stream.on_event()

    async def _connect(self, address: Address, timeout: float, delay_secs: float) -> None:
        await asyncio.sleep(delay_secs)
        try:
            await asyncio.wait_for(self._handshake(address), timeout)
        except asyncio.TimeoutError:
            self.close(f"connecting to {address} timed out")
        except (OSError, ValueError) as error:
            self.close(f"cannot connect to {address}: {error}")
        else:
            asyncio.get_running_loop().call_later(TICK_SECS, self._keep_alive, address)

    def _keep_alive(self, address: Address) -> None:
        if not self._socket:
            return
        asyncio.get_running_loop().call_later(TICK_SECS, self._keep_alive, address)
        multiplexer = self.multiplexer
        has_new_data = multiplexer.has_data_since_ping
        match self._keepalive.tick(has_calls=multiplexer.has_streams, has_new_data=has_new_data):
            case Action.PING:
                self.ping()
            case Action.RETIRE:
                logger.warning(
                    "replacing a silent connection to %s; unless the engine is frozen, check "
                    "what lies between us and it",
                    address,
                )
                multiplexer.closing_reason = multiplexer.closing_reason or _NO_PING_REPLY
            case Action.CLOSE:
                self.close(_NO_PING_REPLY)
        self.flush()

    async def _handshake(self, address: Address) -> None:
        loop = asyncio.get_running_loop()
        if address.socket_path:
            await loop.create_unix_connection(lambda: self, address.socket_path)
        else:
            await loop.create_connection(lambda: self, address.host, address.port)
        await self.settled.wait()
