"""Keeps the worker in discovery exactly while it can serve, and checks that it really is there.

While etcd does not answer, the frontend may still be sending requests. So the worker stays ready
for the least that its lease can have left, which is half of ETCD_LEASE_TTL.
"""

import asyncio
import logging
import random
import time
from collections.abc import Callable
from dataclasses import dataclass

from sidecar.common import REPLY_SECS
from sidecar.common.tasks import run_together
from sidecar.dynamo_io.errors import DynamoError, LeaseLost, bounded
from sidecar.dynamo_io.servers import least_lease_left
from sidecar.worker.health.engine_monitor import TICK_SECS, EngineMonitor
from sidecar.worker.health.states import NEEDED_TO_REGISTER, TAKEN_OUT, Check, Health
from sidecar.worker.membership.proposal import Offer
from sidecar.worker.membership.registration import CardConflict, Registration

logger = logging.getLogger(__name__)

_VERIFY_SECS = 1
# A worker that was listed is missing for a moment while a watch starts over.
_UNLISTED_SECS = 2.5
# For the kubelet's probes to pass, and the EndpointSlice to follow.
_POD_LISTING_SECS = 20
_FIRST_RETRY_SECS = 5
_LONGEST_RETRY_SECS = 60
_NOT_LISTED = (
    "discovery does not list this worker, so it registers again; if that lasts, look for "
    "Dynamo's errors in this log"
)
_POD_NOT_LISTED = (
    "Kubernetes discovery does not list this pod; check that its containers are ready, and that "
    "it has the label nvidia.com/dynamo-discovery-enabled=true, or a Service with that label"
)


class Listing:
    """Judges whether others can see a worker that has registered.

    Kubernetes lists a pod only once it is ready. So there a worker has to be ready on trust for
    a while, and has to try that again from time to time if it was not listed.
    """

    def __init__(self, *, needs_readiness: bool) -> None:
        self.missing = False
        self._needs_readiness = needs_readiness
        self._secs_left: float = _POD_LISTING_SECS if needs_readiness else _UNLISTED_SECS
        self._retry_secs = _FIRST_RETRY_SECS

    def elapsed(self, seconds: float, *, listed: bool) -> bool:
        """Returns whether to register the instance again."""
        if listed:
            self.missing = False
            self._secs_left = _UNLISTED_SECS
            self._retry_secs = _FIRST_RETRY_SECS
            return False
        self._secs_left -= seconds
        if self._secs_left > 0:
            return False
        if self.missing and self._needs_readiness:
            self.missing = False
            self._secs_left = _POD_LISTING_SECS
        else:
            self.missing = True
            self._secs_left = self._retry_secs
            self._retry_secs = min(2 * self._retry_secs, _LONGEST_RETRY_SECS)
        return True


@dataclass
class DiscoveryMonitor:
    """It runs on the event loop, and owns the registration until the drain begins."""

    health: Health
    engine: EngineMonitor
    registration: Registration
    offer: Offer
    restart: Callable[[str], None]
    _listing: Listing | None = None

    async def run(self) -> None:
        try:
            await run_together(self._keep_registered(), self._keep_verifying())
        except LeaseLost as error:
            self.restart(f"this worker's lease is over ({error})")

    async def _keep_registered(self) -> None:
        while True:
            try:
                await self._reconcile()
            except LeaseLost:
                raise
            except CardConflict as conflict:
                self.health.report(Check.REGISTRATION, str(conflict))
            except DynamoError as error:
                self._report_failure(error)
                # At random, so that two workers that refused each other do not do so again.
                await asyncio.sleep(random.uniform(0.5, 1.5))
            await self.engine.updated.wait()
            self.engine.updated.clear()

    def _report_failure(self, cause: DynamoError) -> None:
        if self.health.passes(*NEEDED_TO_REGISTER):
            remedy = "check the discovery backend, and this worker's access to it"
            self.health.report(Check.REGISTRATION, f"cannot register ({cause}); {remedy}")
        else:
            logger.warning("cannot leave discovery, and will try again: %s", cause)

    async def _reconcile(self) -> None:
        health = self.health
        registration = self.registration
        if not health.passes(Check.RUNTIME, Check.DISCOVERY):
            return
        if not health.passes(*TAKEN_OUT):
            await registration.leave_gently()
        elif not health.passes(*NEEDED_TO_REGISTER):
            await registration.remove_instance()
        elif health.passes(Check.REGISTRATION) and self._listing:
            await self._check_listing(self._listing)
        elif settings := self.engine.settings:
            await registration.register(settings, self.offer)
            self._listing = Listing(needs_readiness=registration.listed_only_when_ready)
            health.report(Check.LISTING, None)
            if settings is self.engine.settings:
                health.report(Check.REGISTRATION, None)

    async def _check_listing(self, listing: Listing) -> None:
        registration = self.registration
        await registration.settle_tie()
        again = listing.elapsed(TICK_SECS, listed=registration.listed)
        problem = _POD_NOT_LISTED if registration.listed_only_when_ready else _NOT_LISTED
        self.health.report(Check.LISTING, problem if listing.missing else None)
        if again:
            await registration.register_again()

    async def _keep_verifying(self) -> None:
        limit = least_lease_left()
        silent_secs = 0.0
        while True:
            began = time.monotonic()
            patience = min(REPLY_SECS, max(limit - silent_secs, 2 * _VERIFY_SECS))
            try:
                await bounded(self.registration.verify(), patience)
            except LeaseLost:
                raise
            except DynamoError as error:
                logger.debug("discovery does not answer: %s", error)
                await asyncio.sleep(_VERIFY_SECS)
                # A pause of our own is not held against it.
                silent_secs += min(time.monotonic() - began, patience + _VERIFY_SECS)
                if silent_secs >= limit:
                    self.health.report(
                        Check.DISCOVERY,
                        f"discovery has not answered for {limit:g} s, so this worker's lease may "
                        "be over; check the discovery backend and the network to it",
                    )
            else:
                silent_secs = 0.0
                self.health.report(Check.DISCOVERY, None)
                await asyncio.sleep(_VERIFY_SECS)
