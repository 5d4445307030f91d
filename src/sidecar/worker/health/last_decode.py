"""Keeps a namespace's last decode worker in routing until no request is in prefill.

The frontend chooses a decode worker only after the prefill, and only in the same namespace. So the
last one first has the prefill workers withdraw, which sends new requests to another namespace.
Kubernetes then hides those workers, so they cannot be asked, and tell it while they have requests.
"""

import asyncio
import itertools
import logging
import math
import time
from dataclasses import dataclass

from sidecar.common import POLL_SECS, Role
from sidecar.worker.health.states import NEEDED_TO_REGISTER, Check, Health, State
from sidecar.worker.membership.conflicts import sort_peers
from sidecar.worker.membership.peers import Peers
from sidecar.worker.membership.report import Message
from sidecar.worker.requests.open_requests import OpenRequests

logger = logging.getLogger(__name__)

# A prefill worker repeats its message after POLL_SECS and the slowest reply, and one may be lost.
_MESSAGE_LASTS_SECS = 3
_NO_DECODE = "the last decode worker is draining, so no new request could be finished"


@dataclass(eq=False)
class LastDecode:
    """Both legs' parts, on the event loop. An aggregated worker has no part."""

    role: Role
    health: Health
    peers: Peers
    requests: OpenRequests
    _needed_until: float = -math.inf

    def hear(self) -> None:
        if self.role is Role.PREFILL:
            self.health.report(Check.DECODE, _NO_DECODE)
        else:
            self._stay_for(_MESSAGE_LASTS_SECS)

    async def keep_up(self) -> None:
        """A prefill worker's part. Call this every POLL_SECS."""
        has_requests = self.health.state is not State.SERVING and bool(self.requests.with_clients)
        if has_requests or not self.health.passes(Check.DECODE):
            decodes = await self._other_leg()
            serving = await self._ask(decodes, Message(other_leg_leaves=has_requests))
            if any(serving) or not serving:
                self.health.report(Check.DECODE, None)

    async def wait_for_prefills(self, pause_secs: float) -> None:
        """A draining decode worker's part. The frontends need that pause to see a card go."""
        told: set[int] = set()
        self.health.stays_in_routing = True
        try:
            for round_number in itertools.count():
                if not await self._is_last():
                    return
                prefills = await self._other_leg()
                has_left = not all(await self._ask(prefills, Message(other_leg_leaves=True)))
                if has_left and not told.issuperset(prefills):
                    self._stay_for(pause_secs + 2 * POLL_SECS)
                    told.update(prefills)
                if time.monotonic() >= self._needed_until:
                    return
                if not round_number:
                    logger.info("this is the last decode worker, so it waits for the prefills")
                await asyncio.sleep(POLL_SECS)
        finally:
            self.health.stays_in_routing = False

    def _stay_for(self, seconds: float) -> None:
        self._needed_until = max(self._needed_until, time.monotonic() + seconds)

    async def _is_last(self) -> bool:
        """Of two that drain together, at least one sees that the other does."""
        own = self.peers.own_card()
        if not (own and self.health.passes(Check.DISCOVERY, *NEEDED_TO_REGISTER)):
            return False
        alike = sort_peers(own, await self.peers.listed.read())[0]
        others = [peer for peer in alike if peer != self.peers.endpoint.worker_id]
        return not any(await self._ask(others, Message()))

    async def _other_leg(self) -> list[int]:
        other = self.peers.other_leg
        if not (other and (own := self.peers.own_card())):
            return []
        wanted = other.role.value, own.model_name
        cards = (await other.listed.read()).items()
        return [worker for worker, card in cards if (card.worker_type, card.model_name) == wanted]

    async def _ask(self, workers: list[int], message: Message) -> list[bool]:
        """Whether each one serves on. One that gives no reply, as the Rust sidecar, does."""
        replies = await asyncio.gather(*(self.peers.tell(worker, message) for worker in workers))
        return [not reply or reply[0].state == State.SERVING.value for reply in replies]
