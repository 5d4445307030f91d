"""Keeps the worker in discovery exactly while it can serve, and checks that it really is there.

While etcd does not answer, the frontend may still be sending requests. So the worker stays ready
for the least that its lease can have left, which is half of ETCD_LEASE_TTL.
"""

import asyncio
import logging
import random
import time
from collections.abc import Callable

from sidecar.common import REPLY_SECS
from sidecar.common.tasks import run_together
from sidecar.dynamo_io.errors import DynamoError, LeaseLost, bounded
from sidecar.dynamo_io.servers import least_lease_left
from sidecar.worker.health.engine_monitor import TICK_SECS, EngineMonitor
from sidecar.worker.health.states import NEEDED_TO_REGISTER, TAKEN_OUT, Check, Health, Listing
from sidecar.worker.membership.registration import CardConflict, Registration

logger = logging.getLogger(__name__)

_VERIFY_SECS = 1
_NOT_LISTED = (
    "discovery does not list this worker, so it registers again; if that lasts, look for "
    "Dynamo's errors in this log"
)
_POD_NOT_LISTED = (
    "Kubernetes discovery does not list this pod; check that its containers are ready, and that "
    "it has the label nvidia.com/dynamo-discovery-enabled=true, or a Service with that label"
)


class DiscoveryMonitor:
    """It runs on the event loop, and owns the registration until the drain begins."""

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
        except LeaseLost as error:
            self._restart(f"this worker's lease is over ({error})")

    async def _keep_registered(self) -> None:
        while True:
            try:
                await self._reconcile()
            except LeaseLost:
                raise
            except CardConflict as conflict:
                self._health.report(Check.REGISTRATION, str(conflict))
            except DynamoError as error:
                self._report_failure(error)
                # At random, so that two workers that refused each other do not do so again.
                await asyncio.sleep(random.uniform(0.5, 1.5))
            await self._engine.updated.wait()
            self._engine.updated.clear()

    def _report_failure(self, cause: DynamoError) -> None:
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
        if not health.passes(*TAKEN_OUT):
            await registration.leave_gently()
        elif not health.passes(*NEEDED_TO_REGISTER):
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
        seconds = min(now - self._listing_checked_at, 2 * TICK_SECS)
        self._listing_checked_at = now
        again = self._listing.elapsed(seconds, listed=registration.listed)
        problem = _POD_NOT_LISTED if registration.listed_only_when_ready else _NOT_LISTED
        self._health.report(Check.LISTING, problem if self._listing.missing else None)
        if again:
            await registration.register_again()

    async def _keep_verifying(self) -> None:
        limit = least_lease_left()
        silent_secs = 0.0
        while True:
            began = time.monotonic()
            patience = min(REPLY_SECS, max(limit - silent_secs, 2 * _VERIFY_SECS))
            try:
                await bounded(self._registration.verify(), patience)
            except LeaseLost:
                raise
            except DynamoError as error:
                logger.debug("discovery does not answer: %s", error)
                await asyncio.sleep(_VERIFY_SECS)
                # A pause of our own is not held against it.
                silent_secs += min(time.monotonic() - began, patience + _VERIFY_SECS)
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
