"""The one owner of the exit: deregister, grace, drain, abort, close, in this order."""

import asyncio
import logging
import math
import os
import signal
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Protocol, TypeVar

from sidecar.common import FAST_POLL_SECS, Role
from sidecar.common.tasks import spawn, wait_until
from sidecar.dynamo_io.connections import SendQueues
from sidecar.dynamo_io.errors import DynamoError
from sidecar.worker.config import Config
from sidecar.worker.health.last_decode import LastDecode
from sidecar.worker.health.states import Health
from sidecar.worker.membership.registration import Registration
from sidecar.worker.requests.open_requests import OpenRequests
from sidecar.worker.translate.errors import ErrorKind, RequestError

logger = logging.getLogger(__name__)

T = TypeVar("T")
Step = Callable[[], Awaitable[object]]

# All steps must fit in a pod's grace period. What one leaves undone ends with the process or lease.
_SHUTDOWN_STEP_SECS = 2
# A socket is empty for an instant when its reader resumes, before Dynamo fills it again.
_EMPTY_LOOKS = 8
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


async def _attempt(name: str, step: Step, seconds: float = _SHUTDOWN_STEP_SECS) -> None:
    """No step may keep the later ones from running."""
    try:
        await asyncio.wait_for(step(), seconds)
    except asyncio.TimeoutError:
        logger.warning("shutdown: gave up %s after %g s", name, seconds)
    except DynamoError as error:
        logger.warning("shutdown: %s failed: %s", name, error)
    except Exception:
        logger.exception("shutdown: %s failed", name)


async def drain(
    config: Config,
    registration: Registration,
    requests: OpenRequests,
    last_decode: LastDecode,
    shutdown: "Shutdown",
) -> None:
    """A worker's part of the shutdown. A relay-only sidecar has no requests, and so none."""
    pause = config.drain_grace_secs / 2 if registration.has_instance else 0
    began = time.monotonic()
    is_decode = config.disaggregation_mode is Role.DECODE
    if is_decode and registration.has_instance and not shutdown.restarts:
        waiting = partial(last_decode.wait_for_prefills, pause)
        await _attempt("waiting for the prefills", waiting, config.drain_timeout_secs)
    waited_secs = time.monotonic() - began
    # As `Registration.leave_gently`, but no step may hold up the next. Whatever these leave in
    # discovery expires with our lease.
    await _attempt("removing the model card", registration.remove_card)
    await asyncio.sleep(pause)
    await _attempt("removing the instance", registration.remove_instance)
    await asyncio.sleep(pause)
    timeout_secs = config.restart_drain_secs if shutdown.restarts else config.drain_timeout_secs
    deadline = time.monotonic() + timeout_secs - waited_secs
    # A prefill is not told when decode has fetched a handoff, so only time can say that.
    handoff_secs = min(config.prefill_drain_secs, config.kv_transfer_timeout_secs)

    def is_finished() -> bool:
        claimable = time.monotonic() < requests.last_handoff_at + handoff_secs
        # After a restart in place, the engine is still there.
        at_risk = claimable and requests.refusal is None and not shutdown.restarts
        return requests.is_idle and not at_risk

    await wait_until(lambda: requests.is_idle, deadline - time.monotonic(), requests.changed)
    await wait_until(is_finished, deadline - time.monotonic())
    if requests.is_idle:
        await _wait_for_readers(SendQueues(config.grpc_endpoint.port), deadline)
        return
    logger.warning(
        "the drain's %g s are over with %d requests open; they can migrate to another worker",
        *(timeout_secs, len(requests.with_clients)),
    )

    def abort_and_check() -> bool:
        error = RequestError(ErrorKind.SHUTTING_DOWN, "the worker is shutting down")
        requests.fail_all(error, with_passed=True)
        return requests.is_idle

    # A client that does not read must not hold up the exit.
    await wait_until(abort_and_check, _SHUTDOWN_STEP_SECS, requests.changed)


async def _wait_for_readers(queues: SendQueues, deadline: float) -> None:
    """A request is over for us once Dynamo has its last chunk, which a client that has paused has
    yet to get."""
    empty_looks = 0
    say_at = time.monotonic() + 1
    while empty_looks < _EMPTY_LOOKS:
        waiting = await asyncio.to_thread(queues.count_waiting)
        if waiting and time.monotonic() >= deadline:
            logger.warning("the drain is over with %d answers not yet read to the end", waiting)
            return
        if waiting and time.monotonic() >= say_at:
            logger.info("waiting for clients to read the end of %d answers", waiting)
            say_at = math.inf
        empty_looks = 0 if waiting else empty_looks + 1
        await asyncio.sleep(FAST_POLL_SECS)


class Service(Protocol):
    # What to do after the drain, in this order, each by its name for the log.
    closers: dict[str, Step]

    async def drain(self) -> None: ...


class Shutdown:
    """Takes every wish to stop or restart, and runs the steps once, on the event loop."""

    def __init__(self, health: Health) -> None:
        self.requested = asyncio.Event()
        # Whether a new process is to follow. A wish to stop overrides that, even a late one.
        self.restarts = False
        self.health = health
        self._finished = asyncio.Event()
        self._signalled = False
        self._cancelled: list[asyncio.Future[Any]] = []

    def handle_signals(self) -> None:
        for number in _STOP_SIGNALS:
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal, number)
        # The process before a restart blocks them, so that none is lost on the way.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)

    def request(self, reason: str) -> None:
        self.restarts = False
        self.health.drain(reason)
        self.requested.set()

    def request_restart(self, cause: str) -> None:
        if not self.requested.is_set():
            self.request(
                f"{cause}; the sidecar finishes its requests, then restarts and registers again"
            )
            self.restarts = True

    async def request_and_wait(self) -> None:
        self.request("POST /drain was called")
        await self._finished.wait()

    async def until_requested(self, work: Awaitable[T]) -> T | None:
        """Runs `work`, which is cancelled when the shutdown is requested. Then gives None."""
        task = asyncio.ensure_future(work)  # noqa: TID251 - awaited below
        requested = spawn(self.requested.wait())
        try:
            either: list[asyncio.Future[Any]] = [task, requested]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            return task.result() if task.done() else None
        finally:
            if task.cancel():
                self._cancelled.append(task)
            requested.cancel()

    async def run(self, service: Service | None) -> None:
        try:
            if service:
                await service.drain()
        except Exception:
            logger.exception("shutdown: the drain failed")
        for name, step in service.closers.items() if service else ():
            await _attempt(name, step)
        self._finished.set()
        await asyncio.sleep(3 * FAST_POLL_SECS)  # for the reply to POST /drain
        # A start-up has a child process and a temporary folder to remove.
        if self._cancelled:
            await asyncio.wait(self._cancelled, timeout=_SHUTDOWN_STEP_SECS)

    def _on_signal(self, number: signal.Signals) -> None:
        if self._signalled:
            logger.warning("a second signal: exiting at once")
            os._exit(128 + number)
        self._signalled = True
        self.request(f"{number.name} was received")
