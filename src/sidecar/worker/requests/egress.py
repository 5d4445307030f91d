"""Hands chunks to Dynamo without ever blocking the event loop.

Dynamo's `send` blocks once a client has stopped reading. So sender threads make the calls. One
is enough until it sticks on a stream; then another takes over the rest, and the stuck one stays
parked until that client reads or leaves. Chunks that are slow to convert have threads of their own.
"""

import asyncio
import logging
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue

from sidecar.common import printable
from sidecar.dynamo_io.runtime import UNBLOCKED_SENDS, Sender, client_has_gone
from sidecar.worker.translate.stream import Chunk

logger = logging.getLogger(__name__)

# Of each kind. Far fewer stalled clients already get new requests refused, and are cut off.
MAX_SENDER_THREADS = 512
# An answer's first chunks skip the thread. Later ones cost less when handed over together.
_DIRECT_SENDS = min(4, UNBLOCKED_SENDS)
_STUCK_AFTER_SECS = 0.005
# Longer than a usual conversion, since several at once would only compete with the event loop.
_SLOW_STUCK_AFTER_SECS = 0.25


class ResponseSink:
    """One request's way back to the frontend. This one, for a call without a client, discards."""

    def __init__(self) -> None:
        # Whether chunks can no longer be delivered. `on_broken` is then called, on the event loop.
        self.broken = False
        self.on_broken: Callable[[], None] | None = None
        # Why, unless it is only that the client has gone.
        self.error: str | None = None

    def expect_slow_chunks(self) -> None:
        """A chunk may take Dynamo long to read, which must then not happen on the event loop."""

    def put(self, chunk: Chunk) -> int:
        """Queue a chunk. Returns the length of the backlog."""
        return 0

    def after_backlog(self, callback: Callable[[], None]) -> None:
        """Call back, on the event loop, once all that is queued now has gone out."""
        callback()

    async def delivered(self) -> None:
        """Until all that is queued now has gone out."""


class KeepingSink(ResponseSink):
    """For a caller that passes no sender, and asks for few tokens."""

    def __init__(self) -> None:
        super().__init__()
        self.chunks: asyncio.Queue[Chunk] = asyncio.Queue()

    def put(self, chunk: Chunk) -> int:
        self.chunks.put_nowait(chunk)
        return 0


class PushSink(ResponseSink):
    """The event loop fills the backlog, and one sender thread at a time empties it."""

    def __init__(self, sender: Sender, threads: "_SenderThreads", slow: "_SenderThreads") -> None:
        super().__init__()
        self._threads = threads
        self._slow_threads = slow
        self._sender = sender
        self._backlog: deque[Chunk | Callable[[], None]] = deque()
        self._turn = threading.Lock()
        self._direct_sends_left = _DIRECT_SENDS

    def expect_slow_chunks(self) -> None:
        self._direct_sends_left = min(self._direct_sends_left, 0)
        self._threads = self._slow_threads

    def put(self, chunk: Chunk) -> int:
        if self._direct_sends_left >= 0:
            self._direct_sends_left -= 1
            if self._direct_sends_left >= 0:
                self._deliver(chunk)
                return 0
        (backlog := self._backlog).append(chunk)
        self._threads.schedule(self)
        return len(backlog)

    def after_backlog(self, callback: Callable[[], None]) -> None:
        if self._direct_sends_left >= 0:
            callback()
        else:
            self._backlog.append(callback)
            self._threads.schedule(self)

    async def delivered(self) -> None:
        if self._direct_sends_left < 0:
            self.after_backlog((event := asyncio.Event()).set)
            await event.wait()

    def drain(self) -> None:
        """Runs on a sender thread. If another has the turn, that one sees our items too."""
        backlog = self._backlog
        while backlog and self._turn.acquire(False):
            while backlog:
                if isinstance(item := backlog.popleft(), dict):
                    self._deliver(item)
                else:
                    self._threads.call_on_loop(item)
            self._turn.release()

    def _deliver(self, chunk: Chunk) -> None:
        if self.broken:
            return
        try:
            self._sender.send(chunk)
        except Exception as error:
            self.broken = True
            if not client_has_gone(error):
                logger.exception("a chunk cannot be sent")
                self.error = f"Dynamo refused a chunk: {printable(error)}"
                # Here, since this can block as a send does. A plain close would pass for success.
                with suppress(RuntimeError):
                    self._sender.close_with_error(self.error)
            self._threads.call_on_loop(self._report_break)

    def _report_break(self) -> None:
        if self.on_broken:
            self.on_broken()


class Egress:
    def __init__(self) -> None:
        self._threads = _SenderThreads(_STUCK_AFTER_SECS)
        self._slow_threads = _SenderThreads(_SLOW_STUCK_AFTER_SECS)

    @property
    def parked_threads(self) -> int:
        """One for each stream whose client is not reading."""
        return self._threads.count + self._slow_threads.count - 2

    def sink(self, sender: Sender) -> PushSink:
        return PushSink(sender, self._threads, self._slow_threads)

    def close(self) -> None:
        self._threads.close()
        self._slow_threads.close()


class _SenderThreads:
    """One that works, and those that are stuck. Only `call_on_loop` may be called from them."""

    def __init__(self, stuck_after_secs: float) -> None:
        self._stuck_after_secs = stuck_after_secs
        self._loop = asyncio.get_running_loop()
        self._ready: deque[PushSink] = deque()
        self._wake_ups: SimpleQueue[bool] = SimpleQueue()
        # Held by the one thread that waits for work; any other that runs out of work exits.
        self._waiting = threading.Lock()
        self._wake_pending = False
        self._watching = False
        self._taken = 0
        self._threads: list[threading.Thread] = []
        self._start_threads(1)

    @property
    def count(self) -> int:
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        return len(self._threads)

    def schedule(self, sink: PushSink) -> None:
        self._ready.append(sink)
        if not self._wake_pending:
            # One hand-off for all the chunks of this turn of the loop.
            self._wake_pending = True
            self._loop.call_soon(self._end_turn)

    def call_on_loop(self, callback: Callable[[], None]) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(callback)

    def close(self) -> None:
        self._wake_ups.put(False)

    def _end_turn(self) -> None:
        self._wake_pending = False
        self._wake()
        if not self._watching:
            self._watch(1)

    def _wake(self) -> None:
        if self._wake_ups.empty():
            self._wake_ups.put(True)

    def _watch(self, reinforcements: int) -> None:
        self._watching = True
        self._loop.call_later(self._stuck_after_secs, self._check, self._taken, reinforcements)

    def _check(self, taken_before: int, reinforcements: int) -> None:
        if not self._ready:
            self._watching = False
        elif self._taken - taken_before < reinforcements and not self._waiting.locked():
            # Doubling gets past many clients that stall at the same moment.
            self._start_threads(reinforcements)
            self._watch(min(reinforcements * 2, 64))
        else:
            self._wake()
            self._watch(1)

    def _start_threads(self, count: int) -> None:
        with suppress(RuntimeError):  # out of threads: the next check tries again
            for _ in range(min(count, MAX_SENDER_THREADS - self.count)):
                thread = threading.Thread(target=self._send_until_idle, name="egress", daemon=True)
                thread.start()
                self._threads.append(thread)

    def _send_until_idle(self) -> None:
        ready = self._ready
        keep_going = True
        while keep_going:
            while ready:
                self._taken += 1
                try:
                    sink = ready.popleft()
                except IndexError:  # another thread was quicker
                    break
                sink.drain()
                del sink
            if not self._waiting.acquire(False):
                return
            keep_going = self._wake_ups.get()
            self._waiting.release()
        # For a thread that is still sending.
        self.close()
