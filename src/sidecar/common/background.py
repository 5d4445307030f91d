"""A thread for long work in pure Python, so that no request holds up the others' tokens."""

import asyncio
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

_TURN_SECS = 0.0005


class _Turn(threading.local):
    ends_at = math.inf

    def begin(self) -> None:
        self.ends_at = time.perf_counter() + _TURN_SECS


_turn = _Turn()
_thread = ThreadPoolExecutor(1, "background", _turn.begin)


def in_background(work: Callable[[], None]) -> "asyncio.Future[None]":
    """`work` must call `give_way` often."""
    return asyncio.get_running_loop().run_in_executor(_thread, work)


def give_way() -> None:
    """Pauses, if called on that thread. Without pauses, the event loop would wait 5 ms for the
    interpreter's lock after each of its system calls."""
    if time.perf_counter() > _turn.ends_at:
        time.sleep(_TURN_SECS)
        _turn.begin()
