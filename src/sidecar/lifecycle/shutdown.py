"""The one owner of the exit: deregister, grace, drain, abort, close, in this order."""

import asyncio
import logging
import os
import signal
import time
from collections.abc import Awaitable, Callable, Mapping

from sidecar.config import Config
from sidecar.lifecycle.health import Health
from sidecar.lifecycle.registration import Registration
from sidecar.text import printable
from sidecar.translate.errors import Failure, Verdict
from sidecar.worker.dispatcher import Dispatcher
from sidecar.worker.handler import Handler

logger = logging.getLogger(__name__)

Step = Callable[[], Awaitable[object]]

_CHECK_SECS = 0.05
_SHUTDOWN_STEP_SECS = 2


async def _wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() >= deadline:
            return False
        await asyncio.sleep(_CHECK_SECS)
    return True


async def _attempt(name: str, step: Step) -> None:
    """No step may keep the later ones from running."""
    try:
        await asyncio.wait_for(step(), _SHUTDOWN_STEP_SECS)
    except asyncio.TimeoutError:
        logger.warning("shutdown: gave up %s after %g s", name, _SHUTDOWN_STEP_SECS)
    except Exception as error:
        logger.warning("shutdown: %s failed: %s", name, printable(error))


class Drain:
    """A worker's part of the shutdown. A relay-only sidecar has no requests, and so none."""

    def __init__(
        self, config: Config, registration: Registration, dispatcher: Dispatcher, handler: Handler
    ) -> None:
        self._config = config
        self._registration = registration
        self._dispatcher = dispatcher
        self._handler = handler

    async def run(self) -> None:
        await self._deregister()
        if not await self._wait_for_requests():
            await self._abort_requests()

    async def _deregister(self) -> None:
        """When an instance goes, the frontend fails the requests that are on their way to it.
        When a card goes, it only stops sending more. So the card goes first."""
        registration = self._registration
        pause = self._config.drain_grace_secs / 2 if registration.listed else 0
        # Whatever these leave in discovery expires with our lease.
        await _attempt("removing the model card", registration.remove_card)
        await asyncio.sleep(pause)
        await _attempt("removing the instance", registration.remove_instance)
        await asyncio.sleep(pause)

    def _idle(self) -> bool:
        return self._dispatcher.idle and not self._handler.open_requests

    async def _wait_for_requests(self) -> bool:
        config = self._config
        # A prefill is not told when decode has fetched a handoff, so only time can say that.
        handoff_secs = min(config.prefill_drain_secs, config.kv_transfer_timeout_secs)

        def finished() -> bool:
            claimable = time.monotonic() < self._dispatcher.last_handoff_at + handoff_secs
            return self._idle() and not (claimable and self._dispatcher.refusal is None)

        return await _wait_until(finished, config.drain_timeout_secs) or self._idle()

    async def _abort_requests(self) -> None:
        logger.warning(
            "the drain's %g s are over with %d requests open; they can migrate to another worker",
            self._config.drain_timeout_secs,
            self._handler.open_requests,
        )
        stopping = Failure(Verdict.SHUTTING_DOWN, "the worker is shutting down")

        def abort_and_check() -> bool:
            self._dispatcher.fail_all(stopping)
            return self._idle()

        # A client that does not read must not hold up the exit.
        await _wait_until(abort_and_check, _SHUTDOWN_STEP_SECS)


class Shutdown:
    """Takes every wish to stop, and runs the steps once, on the event loop."""

    def __init__(self, health: Health) -> None:
        self.requested = asyncio.Event()
        self._health = health
        self._finished = asyncio.Event()
        self._signalled = False

    def handle_signals(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal, number)

    def request(self, reason: str) -> None:
        self._health.drain(reason)
        self.requested.set()

    async def request_and_wait(self) -> None:
        self.request("POST /drain was called")
        await self._finished.wait()

    async def run(self, drain: Drain | None, closers: Mapping[str, Step]) -> None:
        if drain:
            await drain.run()
        for name, step in closers.items():
            await _attempt(name, step)
        self._finished.set()
        await asyncio.sleep(_CHECK_SECS)  # for the reply to POST /drain

    def _on_signal(self, number: signal.Signals) -> None:
        if self._signalled:
            logger.warning("a second signal: exiting at once")
            os._exit(128 + number)
        self._signalled = True
        self.request(f"{number.name} was received")
