"""Watches the engine, and feeds the state machine."""

import asyncio
import logging
import math
import time

from sidecar.common import POLL_SECS, REMINDER_SECS, REPLY_SECS
from sidecar.common.tasks import run_together
from sidecar.openengine.control import ControlError
from sidecar.openengine.handshake import (
    EngineNotReady,
    EngineUnusable,
    check_health,
    handshake,
)
from sidecar.worker.config import Config
from sidecar.worker.engine_settings import EngineSettings, effective_settings
from sidecar.worker.health.states import Check, EngineHealth, Health, Silence, State
from sidecar.worker.requests.engine_checks import QUEUE_SECS, EngineChecks
from sidecar.worker.requests.open_requests import OpenRequests
from sidecar.worker.translate.errors import POISONED_POOL, ErrorKind, RequestError

logger = logging.getLogger(__name__)

TICK_SECS = 0.25
# Between the calls that confirm a failed one.
_CONFIRM_SECS = 0.2


class EngineMonitor:
    """Asks the engine and keeps time, on the event loop. It owns the engine's part of the health,
    and says when to refuse new requests and when to give up on open ones."""

    def __init__(
        self, config: Config, health: Health, requests: OpenRequests, checks: EngineChecks
    ) -> None:
        assert health.engine
        # From the latest handshake.
        self.settings: EngineSettings | None = None
        # Set at each tick, and when the engine comes or goes.
        self.updated = asyncio.Event()
        self.silence = Silence(config.engine_stall_secs if config.ejection else 0)
        self._config = config
        self._health = health
        self._engine: EngineHealth = health.engine
        self._control = requests.control
        self._was_healthy = False
        self._requests = requests
        self._checks = checks
        self._model_length: int | None = None
        self._identified_at = 0.0
        self._test_token_due = asyncio.Event()

    async def run(self, model_length: int | None) -> None:
        """Runs until cancelled. Raises when start-up has failed for good."""
        self._model_length = model_length
        await run_together(self._poll(), self._request_test_tokens(), self._keep_time())

    def _update(self) -> None:
        reason = self._engine.unhealthy_reason
        if reason and self._health.passes(Check.ENGINE):
            # The engine that comes back may be another one.
            self.settings = None
        if (reason is None) != self._health.passes(Check.ENGINE):
            self.updated.set()
        self._was_healthy |= reason is None
        self._health.report(Check.ENGINE, reason)
        # Discovery takes a moment to spread, and requests that still arrive must move on.
        refusal = RequestError(ErrorKind.ENGINE_DOWN, reason) if reason else None
        self._requests.refusal = refusal
        self._requests.changed.set()
        if refusal and self._engine.streams_are_lost:
            self._requests.fail_all(refusal)
        if (self._engine.wants_test_token or self.silence.wants_test_token) and self.settings:
            self._test_token_due.set()

    async def _poll(self) -> None:
        engine = self._engine
        while True:
            engine.asked()
            waiting = self._health.state is State.WAITING
            pause = self._config.grpc_retry_interval_secs if waiting else POLL_SECS
            try:
                if await self._control.replacing_if_silent(self._ask()):
                    engine.answered()
                else:
                    engine.absent("the engine has a new instance id")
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

    async def _ask(self) -> bool:
        """Whether the engine that has answered is still the one of our settings."""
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
            settings = effective_settings(config, info, self._model_length)
            try:
                await asyncio.wait_for(self._requests.pool.connect(), REPLY_SECS)
            except asyncio.TimeoutError:
                raise EngineNotReady("the engine takes no connections for requests") from None
            self.settings = settings
        await check_health(self._control, timeout)
        if (
            self.settings
            and self.settings.engine.server.instance_id == self._requests.poisoned_engine
        ):
            raise EngineNotReady(f"the engine has reported '{POISONED_POOL}', so restart it")
        # Behind a proxy, or between two polls, an engine can change without ever being absent.
        if not (known := self.settings) or time.monotonic() < self._identified_at + 2 * POLL_SECS:
            return True
        self._identified_at = time.monotonic()
        self._engine.replied()
        server = await self._control.server_info(timeout)
        return server.instance_id == known.engine.server.instance_id

    async def _request_test_tokens(self) -> None:
        """When no request shows that the engine works, one of our own has to."""
        while True:
            await self._test_token_due.wait()
            try:
                if settings := self.settings:
                    await self._checks.make_test_token(settings, QUEUE_SECS)
                    self._progressed()
            except RequestError as error:
                self._engine.test_token_failed(str(error))
                await asyncio.sleep(POLL_SECS)
            self._test_token_due.clear()
            self._update()

    async def _keep_time(self) -> None:
        tokens = 0
        started_at = time.monotonic()
        remind_at = started_at + POLL_SECS
        while True:
            began = time.monotonic()
            await asyncio.sleep(TICK_SECS)
            # Time for which we were paused ourselves is not held against the engine.
            seconds = min((now := time.monotonic()) - began, 2 * TICK_SECS)
            if (latest := self._requests.tokens_seen) != tokens:
                tokens = latest
                self._progressed()
                seconds = 0.0
            self.silence.elapsed(seconds, self._work_secs() if seconds else None)
            self._engine.elapsed(seconds, self._requests.longest_waiting_prompt)
            self._update()
            self.updated.set()
            if not self._was_healthy:
                self._limit_start_up(now - started_at, reminds=now >= remind_at)
                remind_at += REMINDER_SECS * (now >= remind_at)

    def _progressed(self) -> None:
        self._engine.progressed()
        self.silence.progressed(time.monotonic())
        self._requests.abandoned.clear()

    def _work_secs(self) -> float | None:
        """The most that the engine's next step can take. None if no token is owed."""
        calls = [call for call in self._requests.calls if call.waits_for == "engine"]
        if not (calls and self.settings):
            return None
        plans = [c.stream.plan for c in (*calls, *self._requests.abandoned) if not c.tokens]
        prompts = [plan.prompt_tokens for plan in plans]
        step_tokens = self.settings.engine.server.capacity.max_batched_tokens or math.inf
        tokens = min(sum(prompts), max(prompts, default=0) + step_tokens)
        secs = sum(plan.slowest_start_secs(math.inf) for plan in plans)
        # Transfers hold up no step, but they can take every place in the batch.
        transfers = [plan.handoff.held_secs for plan in plans if plan.handoff]
        if 0 < self.settings.engine.batch_size <= len(transfers):
            secs += max(transfers)
        return secs + tokens / self._config.engine_min_prefill_rate

    def _limit_start_up(self, waited_secs: float, *, reminds: bool) -> None:
        address = self._control.address
        reason = self._engine.unhealthy_reason
        if waited_secs >= (limit := self._config.grpc_startup_deadline_secs):
            raise EngineUnusable(
                f"no ready engine at {address} after {limit:g} s: {reason}",
                "if the engine is only slow to start, raise --grpc-startup-deadline-secs",
            )
        if reminds:
            logger.info("waiting for the engine at %s: %s", address, reason)
