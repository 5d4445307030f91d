"""Watches the engine and discovery, and feeds the state machine."""

import asyncio
import logging
import time
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

from sidecar.config import Config
from sidecar.lifecycle.health import Check, EngineHealth, Health, State
from sidecar.lifecycle.registration import Registration
from sidecar.lifecycle.startup import settle_target
from sidecar.openengine.control import Control, ControlError
from sidecar.openengine.handshake import (
    EngineNotReady,
    EngineUnusable,
    check_health,
    meet_engine,
)
from sidecar.text import printable
from sidecar.translate.errors import Failure, Verdict
from sidecar.translate.request import Target
from sidecar.worker.dispatcher import Dispatcher

logger = logging.getLogger(__name__)

_TICK_SECS = 0.25
_POLL_SECS = 0.5
_REMINDER_SECS = 30
# The engine gives its own test token 30 s.
_TEST_TOKEN_TIMEOUT_SECS = 35


async def run_together(*coroutines: Coroutine[Any, Any, None]) -> None:
    """Until all have returned, or one has raised."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


class EngineMonitor:
    """Asks the engine and keeps time, on the event loop. It owns the engine's part of the health,
    and tells the dispatcher when to refuse requests and when to give up on open ones."""

    def __init__(
        self, config: Config, health: Health, control: Control, dispatcher: Dispatcher
    ) -> None:
        assert health.engine
        # From the latest handshake.
        self.target: Target | None = None
        # Set after each look at the engine.
        self.updated = asyncio.Event()
        self._config = config
        self._health = health
        self._engine: EngineHealth = health.engine
        self._control = control
        self._dispatcher = dispatcher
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
        if reason and self._health.state is State.SERVING:
            self.target = None
        self._health.report(Check.ENGINE, reason)
        # Discovery takes a moment to spread, and requests that still arrive must move on.
        refusal = Failure(Verdict.ENGINE_DOWN, reason) if reason else None
        self._dispatcher.refusal = refusal
        if refusal and self._engine.streams_are_lost:
            self._dispatcher.fail_all(refusal)
        if self._engine.wants_test_token:
            self._test_token_due.set()
        self.updated.set()

    async def _poll(self) -> None:
        engine = self._engine
        while True:
            engine.asked()
            try:
                await self._ask()
                engine.answered()
            except ControlError as error:
                if not error.is_silence:
                    engine.absent(f"the engine cannot be reached ({error})")
            except EngineNotReady as error:
                engine.answered(str(error))
            except EngineUnusable as error:
                if self._health.state is State.WAITING:
                    raise
                if self._health.reason != str(error):
                    logger.error("cannot rejoin: %s", error)
                engine.absent(str(error))
            self._update()
            waiting = self._health.state is State.WAITING
            await asyncio.sleep(self._config.grpc_retry_interval_secs if waiting else _POLL_SECS)

    async def _ask(self) -> None:
        config = self._config
        timeout = config.grpc_connect_attempt_timeout_secs
        if self._health.state in (State.WAITING, State.WITHDRAWN):
            facts = await meet_engine(
                self._control, config.model_name, timeout, with_sources=not config.disable_kv_events
            )
            self.target = settle_target(config, facts)
        await check_health(self._control, timeout)

    async def _request_test_tokens(self) -> None:
        """When no request shows that the engine works, its own inference probe has to."""
        while True:
            await self._test_token_due.wait()
            try:
                await check_health(self._control, _TEST_TOKEN_TIMEOUT_SECS, with_inference=True)
            except (ControlError, EngineNotReady):
                await asyncio.sleep(_POLL_SECS)
            else:
                self._engine.progressed()
            self._test_token_due.clear()
            self._update()

    async def _notice_replacement(self) -> None:
        """Behind a proxy, or between two polls, an engine can change without ever being absent."""
        while True:
            await asyncio.sleep(2 * _POLL_SECS)
            if (target := self.target) and self._health.state is State.SERVING:
                with suppress(ControlError):
                    server = await self._control.server_info(_TEST_TOKEN_TIMEOUT_SECS)
                    same = server.instance_id == target.engine.server.instance_id
                    if not same and target is self.target:
                        self._engine.absent("the engine has a new instance id")
                        self._update()

    async def _keep_time(self) -> None:
        tokens = 0
        while True:
            began = time.monotonic()
            await asyncio.sleep(_TICK_SECS)
            # Time for which we were paused ourselves is not held against the engine.
            seconds = min(time.monotonic() - began, 2 * _TICK_SECS)
            if (latest := self._dispatcher.tokens_seen) != tokens:
                tokens = latest
                self._engine.progressed()
                seconds = 0.0
            self._engine.elapsed(seconds, self._dispatcher.longest_waiting_prompt)
            self._update()

    async def _limit_start_up(self) -> None:
        limit = self._config.grpc_startup_deadline_secs
        address = self._control.address
        deadline = time.monotonic() + limit
        pause = _POLL_SECS
        while True:
            await asyncio.sleep(min(pause, deadline - time.monotonic()))
            if self._health.state is not State.WAITING:
                return
            if time.monotonic() >= deadline:
                raise EngineUnusable(
                    f"no ready engine at {address} after {limit:g} s: {self._health.reason}; check "
                    "the engine's log and --grpc-endpoint, or raise --grpc-startup-deadline-secs"
                )
            logger.info("waiting for the engine at %s: %s", address, self._health.reason)
            pause = _REMINDER_SECS


class DiscoveryMonitor:
    """Keeps the worker in discovery exactly while its engine can serve, on the event loop."""

    def __init__(self, health: Health, engine: EngineMonitor, registration: Registration) -> None:
        self._health = health
        self._engine = engine
        self._registration = registration

    async def run(self) -> None:
        """Returns when the drain begins, since from then on the shutdown owns the registration."""
        while self._health.state is not State.DRAINING:
            try:
                await self._reconcile()
            except Exception as error:
                # Dynamo raises plain Exception for all that fails in its runtime.
                first_time = self._registration.target is None
                if first_time and not isinstance(error, asyncio.TimeoutError):
                    raise
                cause = printable(error) or type(error).__name__
                logger.warning("cannot join or leave discovery, and will try again: %s", cause)
                await asyncio.sleep(1)
            serving = self._registration.serving
            if serving and serving.done():
                # Dynamo stops serving by itself when it loses its lease in discovery.
                raise RuntimeError("Dynamo's runtime has shut down; its log above says why")
            await self._engine.updated.wait()
            self._engine.updated.clear()

    async def _reconcile(self) -> None:
        if not self._health.passes(Check.ENGINE):
            await self._registration.remove_instance()
        elif not self._health.passes(Check.REGISTRATION) and self._engine.target:
            await self._registration.join(self._engine.target)
            self._health.report(Check.REGISTRATION, None)
