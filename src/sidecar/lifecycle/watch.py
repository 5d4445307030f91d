"""The shell around the state machine: asks the engine, keeps time, and acts on the verdict."""

import asyncio
import logging
import time
from contextlib import suppress

from sidecar.config import Config
from sidecar.lifecycle.state import Lifecycle, Patience, State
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
from sidecar.worker.presence import Presence
from sidecar.worker.target import settle_target

logger = logging.getLogger(__name__)

_TICK_SECS = 0.25
_POLL_SECS = 0.5
_REMINDER_SECS = 30
# The engine gives its own test token 30 s.
_TEST_TOKEN_TIMEOUT_SECS = 35


class EngineWatch:
    def __init__(
        self, config: Config, control: Control, dispatcher: Dispatcher, presence: Presence
    ) -> None:
        patience = Patience(
            config.engine_freeze_timeout_secs,
            config.engine_progress_timeout_secs,
            config.engine_min_prefill_rate,
        )
        self.machine = Lifecycle(patience, self._on_change)
        self._config, self._control = config, control
        self._dispatcher, self._presence = dispatcher, presence
        self._candidate: Target | None = None
        self._news = asyncio.Event()
        self._test_token_due = asyncio.Event()

    async def run(self) -> None:
        """Runs until cancelled. Raises when start-up has failed for good."""
        loops = (self._poll, self._test_tokens, self._notice_replacement, self._tick, self._act)
        tasks = [asyncio.create_task(loop()) for loop in (*loops, self._bound_start_up)]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    def _on_change(self, state: State, reason: str) -> None:
        level = logging.WARNING if state is State.WITHDRAWN else logging.INFO
        logger.log(level, "now %s: %s", state.value, reason, extra={"always": True})
        self._news.set()

    def _review(self) -> None:
        machine, problem = self.machine, self.machine.problem
        # Discovery takes a moment to spread, and requests that still arrive must move on.
        refusal = Failure(Verdict.ENGINE_DOWN, problem) if problem else None
        self._dispatcher.refusal = refusal
        if refusal and machine.streams_are_lost:
            self._dispatcher.fail_all(refusal)
        if machine.wants_test_token:
            self._test_token_due.set()
        self._news.set()

    async def _poll(self) -> None:
        while True:
            self.machine.asked()
            try:
                await self._ask()
                self.machine.answered()
            except ControlError as error:
                if not error.is_silence:
                    self.machine.absent(f"the engine cannot be reached ({error})")
            except EngineNotReady as error:
                self.machine.answered(str(error))
            except EngineUnusable as error:
                if self.machine.state is State.WAITING:
                    raise
                if self.machine.reason != str(error):
                    logger.error("cannot rejoin: %s", error)
                self.machine.absent(str(error))
            self._review()
            waiting = self.machine.state is State.WAITING
            await asyncio.sleep(self._config.grpc_retry_interval_secs if waiting else _POLL_SECS)

    async def _ask(self) -> None:
        config, timeout = self._config, self._config.grpc_connect_attempt_timeout_secs
        if self.machine.state in (State.SERVING, State.DRAINING):
            self._candidate = None
        else:
            facts = await meet_engine(
                self._control, config.model_name, timeout, with_sources=not config.disable_kv_events
            )
            self._candidate = settle_target(config, facts)
        await check_health(self._control, timeout)

    async def _test_tokens(self) -> None:
        """When no request shows that the engine works, its own inference probe has to."""
        while True:
            await self._test_token_due.wait()
            try:
                await check_health(self._control, _TEST_TOKEN_TIMEOUT_SECS, with_inference=True)
            except (ControlError, EngineNotReady):
                await asyncio.sleep(_POLL_SECS)
            else:
                self.machine.progressed()
            self._test_token_due.clear()
            self._review()

    async def _notice_replacement(self) -> None:
        """Behind a proxy, or between two polls, an engine can change without ever being absent."""
        while True:
            await asyncio.sleep(2 * _POLL_SECS)
            if (target := self._presence.target) and self.machine.state is State.SERVING:
                with suppress(ControlError):
                    server = await self._control.server_info(_TEST_TOKEN_TIMEOUT_SECS)
                    same = server.instance_id == target.engine.server.instance_id
                    if not same and target is self._presence.target:
                        self._candidate = None
                        self.machine.absent("the engine has a new instance id")
                        self._review()

    async def _tick(self) -> None:
        tokens, then = 0, time.monotonic()
        while True:
            await asyncio.sleep(_TICK_SECS)
            now = time.monotonic()
            # Time for which we were paused ourselves is not held against the engine.
            seconds, then = min(now - then, 2 * _TICK_SECS), now
            if (latest := self._dispatcher.tokens_seen) != tokens:
                tokens = latest
                self.machine.progressed()
                seconds = 0.0
            self.machine.elapsed(seconds, self._dispatcher.longest_waiting_prompt)
            self._review()

    async def _act(self) -> None:
        while True:
            await self._news.wait()
            self._news.clear()
            try:
                if self.machine.can_join and self._candidate:
                    await self._presence.join(self._candidate)
                    self.machine.joined()
                if self.machine.state is State.DRAINING:
                    await self._presence.leave_gently(self._config.drain_grace_secs / 2)
                elif self.machine.state is not State.SERVING:
                    await self._presence.leave()
            except Exception as error:
                # Dynamo raises plain Exception for all that fails in its runtime.
                if self._presence.target is None and not isinstance(error, asyncio.TimeoutError):
                    raise
                cause = printable(error) or type(error).__name__
                logger.warning("cannot join or leave discovery, and will try again: %s", cause)
                await asyncio.sleep(1)

    async def _bound_start_up(self) -> None:
        limit, address = self._config.grpc_startup_deadline_secs, self._control.address
        deadline, pause = time.monotonic() + limit, _POLL_SECS
        while True:
            await asyncio.sleep(min(pause, deadline - time.monotonic()))
            if self.machine.state is not State.WAITING:
                return
            if time.monotonic() >= deadline:
                raise EngineUnusable(
                    f"no ready engine at {address} after {limit:g} s: {self.machine.reason}; check "
                    "the engine's log and --grpc-endpoint, or raise --grpc-startup-deadline-secs"
                )
            logger.info("waiting for the engine at %s: %s", address, self.machine.reason)
            pause = _REMINDER_SECS
