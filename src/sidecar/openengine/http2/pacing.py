"""Spaces out the reads of busy connections.

The engine writes a step's messages one by one. Waking for each costs more than reading it, in the
sidecar and in the engine, so with many streams we let a few gather.
"""

import asyncio

# The loop's clock counts whole milliseconds, and rounds this down.
PAUSE_SECS = 0.002
MIN_STREAMS = 32


class Pacer:
    """One timer resumes all connections, so that they share a wake-up."""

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
