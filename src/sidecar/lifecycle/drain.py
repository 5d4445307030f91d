"""Lets the work in hand finish, up to a deadline."""

import asyncio
import logging
import time
from collections.abc import Callable

from sidecar.config import Config
from sidecar.translate.errors import Failure, Verdict
from sidecar.worker.dispatcher import Dispatcher
from sidecar.worker.handler import Handler

logger = logging.getLogger(__name__)

_CHECK_SECS = 0.05
# For last chunks and aborts. A client that does not read must not hold up the exit.
_FAREWELL_SECS = 2


async def _wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() >= deadline:
            return False
        await asyncio.sleep(_CHECK_SECS)
    return True


async def drain(config: Config, dispatcher: Dispatcher, handler: Handler, *, listed: bool) -> None:
    """`listed` says whether routers may still be sending to this worker."""
    if listed:
        await asyncio.sleep(config.drain_grace_secs)
    # A prefill is not told when decode has fetched a handoff, so only time can say that it is safe.
    handoff_secs = min(config.prefill_drain_secs, config.kv_transfer_timeout_secs)

    def idle() -> bool:
        return dispatcher.idle and not handler.open_requests

    def finished() -> bool:
        claimable = time.monotonic() < dispatcher.last_handoff_at + handoff_secs
        return idle() and not (claimable and dispatcher.refusal is None)

    if await _wait_until(finished, config.drain_timeout_secs) or idle():
        return
    logger.warning(
        "the drain's %g s are over with %d requests open; they can migrate to another worker",
        config.drain_timeout_secs,
        handler.open_requests,
    )
    stopping = Failure(Verdict.SHUTTING_DOWN, "the worker is shutting down")

    def cut_and_idle() -> bool:
        dispatcher.fail_all(stopping)
        return idle()

    await _wait_until(cut_and_idle, _FAREWELL_SECS)
