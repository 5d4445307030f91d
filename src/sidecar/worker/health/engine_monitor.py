"""Watches the engine, and feeds the state machine."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress

from sidecar.common import POLL_SECS, REMINDER_SECS, REPLY_SECS
from sidecar.common.tasks import run_together
from sidecar.openengine.control import ControlError
from sidecar.openengine.handshake import (
    EngineNotReady,
    EngineUnusable,
    check_health,
    handshake,
)
from sidecar.openengine.info import EngineInfo
from sidecar.worker.config import Config
from sidecar.worker.engine_settings import EngineSettings
from sidecar.worker.health.engine_health import EngineHealth
from sidecar.worker.health.states import Check, Health, State
from sidecar.worker.requests.inflight import InFlight, make_test_token
from sidecar.worker.translate.errors import ErrorKind, RequestError

logger = logging.getLogger(__name__)

TICK_SECS = 0.25
_CONFIRM_SECS = 0.2
# It queues behind real requests. The progress timeout judges the engine, and this only a lost call.
_TEST_TOKEN_TIMEOUT_SECS = 35


Settle = Callable[[Config, EngineInfo], EngineSettings]


class EngineMonitor:
    """Asks the engine and keeps time, on the event loop. It owns the engine's part of the health,
    and tells the inflight when to refuse requests and when to give up on open ones."""

    def __init__(self, config: Config, health: Health, inflight: InFlight, settle: Settle) -> None:
        assert health.engine
        # From the latest handshake.
        self.settings: EngineSettings | None = None
        # Set after each look at the engine.
        self.updated = asyncio.Event()
        self._config = config
        self._health = health
        self._engine: EngineHealth = health.engine
        self._control = inflight.control
        self._settle = settle
        self._was_healthy = False
        self._inflight = inflight
        self._test_token_due = asyncio.Event()

    async def run(self) -> None:
        """Runs until cancelled. Raises when start-up has failed for good."""
        await run_together(
            self._poll(),
            self._request_test_tokens(),
            self._notice_replacement(),
            self._keep_time(),
            self._limit_start_up(),
        )

    def _update(self) -> None:
        reason = self._engine.unhealthy_reason
        if reason and self._health.passes(Check.ENGINE):
            # The engine that comes back may be another one.
            self.settings = None
        self._was_healthy |= reason is None
        self._health.report(Check.ENGINE, reason)
        # Discovery takes a moment to spread, and requests that still arrive must move on.
        refusal = RequestError(ErrorKind.ENGINE_DOWN, reason) if reason else None
        self._inflight.refusal = refusal
        if refusal and self._engine.streams_are_lost:
            self._inflight.fail_all(refusal)
        if self._engine.wants_test_token:
            self._test_token_due.set()
        self.updated.set()

    async def _poll(self) -> None:
        engine = self._engine
        while True:
            engine.asked()
            waiting = self._health.state is State.WAITING
            pause = self._config.grpc_retry_interval_secs if waiting else POLL_SECS
            try:
                await self._control.replacing_if_silent(self._ask())
                engine.answered()
            except ControlError as error:
                self._count_failure(error)
                pause = pause if engine.unhealthy_reason else _CONFIRM_SECS
            except EngineNotReady as error:
                engine.answered(f"{error}; if that lasts, check the engine's log")
            except EngineUnusable as error:
                if not self._was_healthy:
                    raise
                if self._health.reason != str(error):
                    logger.error("cannot rejoin: %s", error)
                engine.absent(str(error))
            self._update()
            await asyncio.sleep(pause)

    def _count_failure(self, error: ControlError) -> None:
        reason = f"the engine cannot be reached ({error}); check that it runs, and --grpc-endpoint"
        if error.is_unavailable:
            self._engine.unavailable(reason, connected=error.connected)
        elif not error.is_silence:
            self._engine.call_failed(reason)

    async def _ask(self) -> None:
        config = self._config
        timeout = config.grpc_connect_attempt_timeout_secs
        unsettled = self.settings is None or not self._health.passes(Check.ENGINE)
        if unsettled and self._health.state is not State.DRAINING:
            info = await handshake(
                self._control,
                config.model_name,
                timeout,
                with_sources=not config.disable_kv_events,
                on_reply=self._engine.replied,
            )
            self._engine.replied()
            settings = self._settle(config, info)
            try:
                await asyncio.wait_for(self._inflight.pool.connect(), REPLY_SECS)
            except asyncio.TimeoutError:
                raise EngineNotReady("the engine takes no connections for requests") from None
            self.settings = settings
        await check_health(self._control, timeout)

    async def _request_test_tokens(self) -> None:
        """When no request shows that the engine works, one of our own has to."""
        while True:
            await self._test_token_due.wait()
            try:
                if settings := self.settings:
                    await make_test_token(self._inflight.pool, settings, _TEST_TOKEN_TIMEOUT_SECS)
                    self._engine.progressed()
                else:
                    await asyncio.sleep(POLL_SECS)
            except RequestError as error:
                self._engine.test_token_failed(str(error))
                await asyncio.sleep(POLL_SECS)
            self._test_token_due.clear()
            self._update()

    async def _notice_replacement(self) -> None:
        """Behind a proxy, or between two polls, an engine can change without ever being absent."""
        while True:
            await asyncio.sleep(2 * POLL_SECS)
            if (settings := self.settings) and self._health.passes(Check.ENGINE):
                with suppress(ControlError):
                    server = await self._control.server_info(REPLY_SECS)
                    same = server.instance_id == settings.engine.server.instance_id
                    if not same and settings is self.settings:
                        self._engine.absent("the engine has a new instance id")
                        self._update()

    async def _keep_time(self) -> None:
        tokens = 0
        while True:
            began = time.monotonic()
            await asyncio.sleep(TICK_SECS)
            # Time for which we were paused ourselves is not held against the engine.
            seconds = min(time.monotonic() - began, 2 * TICK_SECS)
            if (latest := self._inflight.tokens_seen) != tokens:
                tokens = latest
                self._engine.progressed()
                seconds = 0.0
            self._engine.elapsed(seconds, self._inflight.longest_waiting_prompt)
            self._update()

    async def _limit_start_up(self) -> None:
        limit = self._config.grpc_startup_deadline_secs
        address = self._control.address
        deadline = time.monotonic() + limit
        pause = POLL_SECS
        while True:
            await asyncio.sleep(min(pause, deadline - time.monotonic()))
            if self._was_healthy:
                return
            reason = self._engine.unhealthy_reason
            if time.monotonic() >= deadline:
                raise EngineUnusable(
                    f"no ready engine at {address} after {limit:g} s: {reason}. If it is only "
                    "slow to start, raise --grpc-startup-deadline-secs"
                )
            logger.info("waiting for the engine at %s: %s", address, reason)
            pause = REMINDER_SECS
