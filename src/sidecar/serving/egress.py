"""Hands chunks to Dynamo without ever blocking the event loop.

Dynamo's `send` blocks once a client has stopped reading. So sender threads make the calls. One
is enough until it sticks on a stream; then another takes over the rest, and the stuck one stays
parked until that client reads or leaves.
"""

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Protocol

from sidecar.translate.stream import Chunk

_STUCK_AFTER_SECS = 0.005
# Dynamo queues 128 frames for each request, so this many can never block.
_DIRECT_SENDS = 32


class Sender(Protocol):
    def send(self, chunk: Chunk) -> None: ...

    def close(self) -> None: ...


class ResponseSink(Protocol):
    """One request's way back to the frontend."""

    # Called, with the cause, when chunks can no longer be delivered.
    on_broken: Callable[[Exception], None]

    def put(self, chunk: Chunk) -> int:
        """Queue a chunk. Returns the length of the backlog."""

    def after_backlog(self, callback: Callable[[], None]) -> None:
        """Call back, on the event loop, once all that is queued now has gone out."""


class PushOutlet:
    def __init__(self, egress: "Egress", sender: Sender) -> None:
        self.on_broken: Callable[[Exception], None] = lambda _: None
        self._egress = egress
        self._send = sender.send
        self._backlog: deque[Chunk | Callable[[], None]] = deque()
        self._turn = threading.Lock()
        self._direct_sends_left = _DIRECT_SENDS
        self._broken = False

    def put(self, chunk: Chunk) -> int:
        if self._direct_sends_left > 0:
            self._direct_sends_left -= 1
            self._deliver(chunk)
            return 0
        self._direct_sends_left = -1
        (backlog := self._backlog).append(chunk)
        self._egress.schedule(self)
        return len(backlog)

    def after_backlog(self, callback: Callable[[], None]) -> None:
        if self._direct_sends_left >= 0:
            callback()
        else:
            self._backlog.append(callback)
            self._egress.schedule(self)

    def drain(self) -> None:
        """Runs on a sender thread. If another has the turn, that one sees our items too."""
        backlog = self._backlog
        while backlog and self._turn.acquire(False):
            while backlog:
                if isinstance(item := backlog.popleft(), dict):
                    self._deliver(item)
                else:
                    self._egress.call_on_loop(item)
            self._turn.release()

    def _deliver(self, chunk: Chunk) -> None:
        if self._broken:
            return
        try:
            self._send(chunk)
        except Exception as error:
            self._broken = True
            cause = error.with_traceback(None)
            self._egress.call_on_loop(lambda: self.on_broken(cause))


class Egress:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._ready: deque[PushOutlet] = deque()
        self._wake_ups: SimpleQueue[bool] = SimpleQueue()
        # Held by the one thread that waits for work; any other that runs out of work exits.
        self._waiting = threading.Lock()
        self._wake_pending = False
        self._watching = False
        self._taken = 0
        self._start_threads(1)

    def outlet(self, sender: Sender) -> PushOutlet:
        return PushOutlet(self, sender)

    def schedule(self, outlet: PushOutlet) -> None:
        self._ready.append(outlet)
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
        self._loop.call_later(_STUCK_AFTER_SECS, self._check, self._taken, reinforcements)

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
            for _ in range(count):
                threading.Thread(target=self._send_until_idle, name="egress", daemon=True).start()

    def _send_until_idle(self) -> None:
        ready = self._ready
        keep_going = True
        while keep_going:
            while ready:
                self._taken += 1
                try:
                    outlet = ready.popleft()
                except IndexError:  # another thread was quicker
                    break
                outlet.drain()
                del outlet
            if not self._waiting.acquire(False):
                return
            keep_going = self._wake_ups.get()
            self._waiting.release()
