"""Watches the engine and discovery, and feeds the state machine."""

import asyncio
import logging
import os
import random
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from sidecar.common.text import printable
from sidecar.config import Config
from sidecar.lifecycle.health import NEEDED_TO_REGISTER, Check, EngineHealth, Health, Listing, State
from sidecar.lifecycle.registration import CannotServe, CardConflict, Registration, RegistrationLost
from sidecar.lifecycle.startup import effective_settings
from sidecar.openengine.control import Control, ControlError
from sidecar.openengine.handshake import (
    EngineNotReady,
    EngineUnusable,
    check_health,
    handshake,
)
from sidecar.openengine.pool import Pool
from sidecar.openengine.settings import EngineSettings
from sidecar.serving.inflight import InFlight
from sidecar.serving.probe import make_test_token
from sidecar.translate.errors import ErrorKind, RequestError

logger = logging.getLogger(__name__)

_TICK_SECS = 0.25
_POLL_SECS = 0.5
_CONFIRM_SECS = 0.2
_CONNECT_SECS = 2
_REMINDER_SECS = 30
_TEST_TOKEN_TIMEOUT_SECS = 35
_VERIFY_SECS = 1
# Dynamo's default. It renews a lease half-way, so a worker that is cut off has at least half left.
_LEASE_SECS = 30
_NOT_LISTED = (
    "discovery does not list this worker, so it registers again; if that lasts, look for "
    "Dynamo's errors in this log"
)
_POD_NOT_LISTED = (
    "Kubernetes discovery does not list this pod; check that all its containers are ready, and "
    "that a Service labelled nvidia.com/dynamo-discovery-enabled=true selects it"
)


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
    and tells the inflight when to refuse requests and when to give up on open ones."""

    def __init__(
        self, config: Config, health: Health, control: Control, pool: Pool, inflight: InFlight
    ) -> None:
        assert health.engine
        # From the latest handshake.
        self.settings: EngineSettings | None = None
        # Set after each look at the engine.
        self.updated = asyncio.Event()
        self._config = config
        self._health = health
        self._engine: EngineHealth = health.engine
        self._control = control
        self._pool = pool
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
            pause = self._config.grpc_retry_interval_secs if waiting else _POLL_SECS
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
                self._control, config.model_name, timeout, with_sources=not config.disable_kv_events
            )
            settings = effective_settings(config, info)
            try:
                await asyncio.wait_for(self._pool.connect(), _CONNECT_SECS)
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
                    await make_test_token(self._pool, settings, _TEST_TOKEN_TIMEOUT_SECS)
                    self._engine.progressed()
                else:
                    await asyncio.sleep(_POLL_SECS)
            except RequestError as error:
                self._engine.test_token_failed(str(error))
                await asyncio.sleep(_POLL_SECS)
            self._test_token_due.clear()
            self._update()

    async def _notice_replacement(self) -> None:
        """Behind a proxy, or between two polls, an engine can change without ever being absent."""
        while True:
            await asyncio.sleep(2 * _POLL_SECS)
            if (settings := self.settings) and self._health.passes(Check.ENGINE):
                with suppress(ControlError):
                    server = await self._control.server_info(_TEST_TOKEN_TIMEOUT_SECS)
                    same = server.instance_id == settings.engine.server.instance_id
                    if not same and settings is self.settings:
                        self._engine.absent("the engine has a new instance id")
                        self._update()

    async def _keep_time(self) -> None:
        tokens = 0
        while True:
            began = time.monotonic()
            await asyncio.sleep(_TICK_SECS)
            # Time for which we were paused ourselves is not held against the engine.
            seconds = min(time.monotonic() - began, 2 * _TICK_SECS)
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
        pause = _POLL_SECS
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
            pause = _REMINDER_SECS


class DiscoveryMonitor:
    """Keeps the worker in discovery exactly while it can serve, and checks that it really is there.

    It runs on the event loop, and owns the registration until the drain begins.
    """

    def __init__(
        self,
        health: Health,
        engine: EngineMonitor,
        registration: Registration,
        restart: Callable[[str], None],
    ) -> None:
        self._health = health
        self._engine = engine
        self._registration = registration
        self._restart = restart
        self._listing = Listing(needs_readiness=registration.listed_only_when_ready)
        self._listing_checked_at = time.monotonic()

    async def run(self) -> None:
        try:
            await run_together(self._keep_registered(), self._keep_verifying())
        except RegistrationLost as error:
            self._restart(str(error))

    async def _keep_registered(self) -> None:
        while True:
            try:
                await self._reconcile()
            except RegistrationLost:
                raise
            except CardConflict as conflict:
                self._health.report(Check.REGISTRATION, str(conflict))
            except Exception as error:  # Dynamo raises plain ones
                self._report_failure(printable(error, 300) or "it does not answer")
                # At random, so that two workers that refused each other do not do so again.
                await asyncio.sleep(random.uniform(0.5, 1.5))
            await self._engine.updated.wait()
            self._engine.updated.clear()

    def _report_failure(self, cause: str) -> None:
        if self._health.passes(*NEEDED_TO_REGISTER):
            remedy = "check the discovery backend, and this worker's access to it"
            self._health.report(Check.REGISTRATION, f"cannot register ({cause}); {remedy}")
        else:
            logger.warning("cannot leave discovery, and will try again: %s", cause)

    async def _reconcile(self) -> None:
        health = self._health
        registration = self._registration
        if not health.passes(Check.RUNTIME, Check.DISCOVERY):
            return
        if not health.passes(*NEEDED_TO_REGISTER):
            await registration.remove_instance()
        elif health.passes(Check.REGISTRATION):
            await self._check_listing()
        elif settings := self._engine.settings:
            await registration.register(settings)
            self._listing = Listing(needs_readiness=registration.listed_only_when_ready)
            health.report(Check.LISTING, None)
            if settings is self._engine.settings:
                health.report(Check.REGISTRATION, None)

    async def _check_listing(self) -> None:
        registration = self._registration
        await registration.settle_tie()
        now = time.monotonic()
        seconds = min(now - self._listing_checked_at, 2 * _TICK_SECS)
        self._listing_checked_at = now
        again = self._listing.elapsed(seconds, listed=registration.listed)
        problem = _POD_NOT_LISTED if registration.listed_only_when_ready else _NOT_LISTED
        self._health.report(Check.LISTING, problem if self._listing.missing else None)
        if again:
            await registration.register_again()

    async def _keep_verifying(self) -> None:
        lease = os.environ.get("ETCD_LEASE_TTL", "")
        limit = (int(lease) if lease.isdigit() else _LEASE_SECS) / 2
        silent_secs = 0.0
        while True:
            began = time.monotonic()
            try:
                await asyncio.wait_for(self._registration.verify(), 2 * _VERIFY_SECS)
            except (RegistrationLost, CannotServe):
                raise
            except Exception as error:
                logger.debug("discovery does not answer: %r", error)
                await asyncio.sleep(_VERIFY_SECS)
                silent_secs += min(time.monotonic() - began, 3 * _VERIFY_SECS)
                if silent_secs >= limit:
                    self._health.report(
                        Check.DISCOVERY,
                        f"discovery has not answered for {limit:g} s, so this worker's lease may "
                        "be over; check the discovery backend and the network to it",
                    )
            else:
                silent_secs = 0.0
                self._health.report(Check.DISCOVERY, None)
                await asyncio.sleep(_VERIFY_SECS)
