"""This worker's entries in Dynamo's discovery: its model card, and its instance.

The frontend serves only the card that it saw first, so ours goes through the states below.
At first the instance follows the card in. It may come and go while the card stays.
"""

import asyncio
import json
import logging
import math
import time
from collections.abc import Awaitable, Callable
from enum import Enum, auto
from typing import Any

from sidecar.common import REPLY_SECS, SidecarError, printable
from sidecar.common.tasks import spawn, wait_until
from sidecar.dynamo_io import cards
from sidecar.dynamo_io.cards import Card, CardWatch, Json
from sidecar.dynamo_io.errors import BadModelConfig, LeaseLost, NoSuchCard, bounded
from sidecar.dynamo_io.runtime import Endpoint
from sidecar.worker.config import Config
from sidecar.worker.engine_settings import EngineSettings
from sidecar.worker.membership.conflicts import (
    CardSummary,
    find_conflicts,
    find_warnings,
    summaries,
)
from sidecar.worker.membership.proposal import Offer, Proposal, propose
from sidecar.worker.membership.suspects import BLOCKS_VARIABLE
from sidecar.worker.model import ModelFiles

logger = logging.getLogger(__name__)

# These outlast a restart in place: the taints, a cordon, and whether peers with another card came
# first.
CORDON_VARIABLE = "_TRTLLM_SIDECAR_CORDONED"
_TAINTS_VARIABLE = "_TRTLLM_SIDECAR_TAINTS"
_YIELDED_VARIABLE = "_TRTLLM_SIDECAR_YIELDED"
KEPT_VARIABLES = (CORDON_VARIABLE, _TAINTS_VARIABLE, _YIELDED_VARIABLE, BLOCKS_VARIABLE)

# A frontend refuses a card that changes in place, so it must see the old one go.
_CARD_GAP_SECS = 1.5
# If an instance returns within 5 s, a frontend can choose it a moment before it clears the
# tombstone of its removal, and fail that request. It chooses none that lacks a card, so a
# returning instance comes this long before its card.
INSTANCE_LEAD_SECS = 0.2
# How long the winner of a tie waits for the other worker to give way.
_TIE_SECS = REPLY_SECS / 2
# For a worker to start again after its drain, which takes a few seconds.
RESTART_SECS = 30
_TOPOLOGY_TAINTS = "dynamo.topology/"


class CardConflict(SidecarError):
    """The frontend would send us no request."""


class CardState(Enum):
    ABSENT = auto()
    # Our card is in discovery, but we have yet to see it there without a rival.
    PROPOSED = auto()
    # A rival has registered at the same moment.
    TIED = auto()
    ACCEPTED = auto()
    # Our card is out again. Unlike after YIELDED, we may come back as soon as the rival has gone.
    LOST_TIE = auto()
    # Rivals came first.
    YIELDED = auto()
    # Those rivals have gone, but may only be restarting.
    AWAITING_RIVALS = auto()


class Event(Enum):
    PUBLISH = auto()
    REMOVE = auto()
    SEE_RIVAL = auto()
    SEE_NO_RIVAL = auto()
    SEE_OWN_CARD = auto()
    # What we saw may no longer hold.
    DOUBT = auto()
    LOSE_TIE = auto()


# An event that a state does not list leaves it as it is.
_TRANSITIONS = {
    CardState.ABSENT: {
        Event.PUBLISH: CardState.PROPOSED,
        Event.SEE_RIVAL: CardState.YIELDED,
        Event.LOSE_TIE: CardState.LOST_TIE,
    },
    CardState.PROPOSED: {
        Event.SEE_OWN_CARD: CardState.ACCEPTED,
        Event.SEE_RIVAL: CardState.TIED,
        Event.REMOVE: CardState.ABSENT,
    },
    CardState.TIED: {Event.SEE_NO_RIVAL: CardState.PROPOSED, Event.REMOVE: CardState.ABSENT},
    CardState.ACCEPTED: {Event.DOUBT: CardState.PROPOSED, Event.REMOVE: CardState.ABSENT},
    CardState.LOST_TIE: {Event.PUBLISH: CardState.PROPOSED, Event.SEE_RIVAL: CardState.YIELDED},
    CardState.YIELDED: {
        Event.PUBLISH: CardState.PROPOSED,
        Event.SEE_NO_RIVAL: CardState.AWAITING_RIVALS,
    },
    CardState.AWAITING_RIVALS: {
        Event.PUBLISH: CardState.PROPOSED,
        Event.SEE_RIVAL: CardState.YIELDED,
        Event.DOUBT: CardState.YIELDED,
    },
}
_IN_DISCOVERY = (CardState.PROPOSED, CardState.TIED, CardState.ACCEPTED)
_BEHIND_RIVALS = (CardState.YIELDED, CardState.AWAITING_RIVALS)


class Registration:
    """Owns what this worker has in discovery, on the event loop. The monitor drives it until the
    drain begins, and the shutdown from then on."""

    def __init__(
        self,
        config: Config,
        endpoint: Endpoint,
        serve: Callable[[str], Awaitable[None]],
        use_engine: Callable[[EngineSettings, str], Awaitable[None]],
        kept: dict[str, str],
    ) -> None:
        """`serve` answers requests for a model's name. `use_engine` is awaited before any come."""
        self.worker_id = endpoint.worker_id
        self.taints: set[str] = set(json.loads(kept.get(_TAINTS_VARIABLE, "[]")))
        self.warnings: list[str] = []
        # Dynamo's card for our files: from the model's check, or else the first that we register.
        self.preview: Json = {}
        # The card that we have in discovery, or had there last, as our peers read it.
        self.own_card: CardSummary | None = None
        # Whether we have registered the instance. Whether others can see it is `listed`.
        self.has_instance = False
        # Done when Dynamo stops serving the endpoint.
        self.serving: asyncio.Future[None] | None = None
        # Kubernetes discovery shows a pod's entries, even to itself, only while the pod is ready.
        self.listed_only_when_ready = config.discovery_backend == "kubernetes"
        self._config = config
        self._endpoint = endpoint
        self._serve = serve
        self._use_engine = use_engine
        self._kept = kept
        self._cards = CardWatch(endpoint)
        self._card: Card | None = None
        self._state = CardState.YIELDED if kept.get(_YIELDED_VARIABLE) else CardState.ABSENT
        self._state_since = self._looked_at = -math.inf
        self._taints_lock = asyncio.Lock()
        endpoint.runtime.add_route("update/model_taints", self._update_taints)

    @property
    def listed(self) -> bool:
        return self._endpoint.lists_us

    @property
    def in_conflict(self) -> bool:
        return self._state in (CardState.LOST_TIE, *_BEHIND_RIVALS)

    @property
    def _has_card(self) -> bool:
        return self._state in _IN_DISCOVERY

    @property
    def _secs_in_state(self) -> float:
        return time.monotonic() - self._state_since

    def _fire(self, event: Event) -> None:
        if state := _TRANSITIONS[self._state].get(event):
            self._state = state
            self._state_since = time.monotonic()
            self._kept[_YIELDED_VARIABLE] = "1" if state in _BEHIND_RIVALS else ""

    async def register(self, settings: EngineSettings, offer: Offer) -> None:
        await self._endpoint.watch()
        proposal = await self._propose(settings, offer)
        await self._use_engine(proposal.settings, proposal.card.model_name)
        if self._state is not CardState.ACCEPTED:
            await self._publish_card(proposal.card, offer.model)
        if self.listed_only_when_ready:
            await self._publish_instance()
            return
        await bounded(wait_until(self.settle_tie))
        await self._publish_instance()
        await bounded(wait_until(lambda: self.listed))

    async def register_again(self) -> None:
        """On Kubernetes this writes all our entries anew, and other cards may have come first."""
        if self.listed_only_when_ready:
            self._fire(Event.DOUBT)
        await self._publish_instance()

    async def remove_instance(self) -> None:
        if self.has_instance:
            await self._endpoint.remove_instance()
            self.has_instance = False

    async def remove_card(self) -> None:
        if self._has_card:
            # First, or `verify` would take its absence for the end of our lease.
            self._fire(Event.DOUBT)
            await cards.remove_card(self._endpoint)
            self._fire(Event.REMOVE)

    async def leave_gently(self) -> None:
        """When an instance goes, the frontend fails the requests that are on their way to it.
        When a card goes, it only stops sending more. So the card goes first."""
        await self.remove_card()
        if self.has_instance:
            await asyncio.sleep(self._config.drain_grace_secs / 2)
            await self.remove_instance()

    async def verify(self) -> None:
        """Asks discovery itself, since a watch says nothing when its server has gone."""
        if self.serving and self.serving.done():
            raise LeaseLost("Dynamo's runtime has shut down")
        # There is no lease on Kubernetes, and the frontend too goes on without the API server.
        if self.listed_only_when_ready:
            return
        state = self._state, self._state_since
        try:
            async with self._taints_lock:
                await cards.set_taints(self._endpoint, self.taints)
        except NoSuchCard:
            if state == (CardState.ACCEPTED, self._state_since):
                self._fire(Event.REMOVE)
                # No router can be sending to us, so the drain needs no grace period.
                self.has_instance = self.listed
                cause = "discovery has dropped this worker, as it does when a lease ends"
                raise LeaseLost(cause) from None

    async def settle_tie(self) -> bool:
        """Workers that register at the same moment do not see each other's cards beforehand.
        All but the one with the lowest id give way. Returns whether our card is accepted."""
        if not self._card or self._state not in (CardState.PROPOSED, CardState.TIED):
            return self._state is CardState.ACCEPTED
        found = await self._cards.read()
        own = found.pop(self.worker_id, None)
        self.preview = self.preview or own or {}
        ours = CardSummary.expected(self._card, self.preview)
        conflicts = find_conflicts(ours, peers := summaries(found))
        self._fire(Event.SEE_RIVAL if conflicts else Event.SEE_NO_RIVAL)
        # A rival that stays was there first, or is of a kind that never gives way.
        if conflicts and (min(conflicts) < self.worker_id or self._secs_in_state > _TIE_SECS):
            await self._give_way(conflicts, Event.LOSE_TIE)
        elif own and not conflicts:
            self._fire(Event.SEE_OWN_CARD)
            self.own_card = ours
            self._cards.close()
            # The frontend keeps a peer's settings after that peer has gone, so these never expire.
            self.warnings = list(dict.fromkeys([*self.warnings, *find_warnings(ours, peers)]))
        return bool(own and not conflicts)

    async def _propose(self, settings: EngineSettings, offer: Offer) -> Proposal:
        if self._state is CardState.ACCEPTED and self.own_card and not self.listed_only_when_ready:
            # Our card has stayed in discovery, and keeps its place if it still fits the engine.
            proposal = await propose(settings, offer, [self.own_card], is_own=True)
            if proposal.card == self._card:
                return proposal
        # Rivals may have come and gone while our engine, or discovery, was away.
        if self._has_card or time.monotonic() > self._looked_at + 2 * REPLY_SECS:
            self._fire(Event.DOUBT)
        peers = summaries(await self._cards.read())
        self._looked_at = time.monotonic()
        peers.pop(self.worker_id, None)
        proposal = await propose(settings, offer, peers.values())
        card = proposal.card
        self.preview = proposal.preview or self.preview
        if self._has_card and card != self._card:
            logger.warning("the engine's limits have changed, so this worker registers again")
        if conflicts := find_conflicts(CardSummary.expected(card, self.preview), peers):
            await self._give_way(conflicts, Event.SEE_RIVAL)
        if all(peer.model_name != card.model_name for peer in peers.values()):
            self._fire(Event.SEE_NO_RIVAL)
            # Peers that have lost their leases drain and restart, and must find their place free.
            wait = self._config.restart_drain_secs + RESTART_SECS
            if self._state is CardState.AWAITING_RIVALS and self._secs_in_state < wait:
                raise CardConflict(
                    "the workers with the conflicting model card have gone, but may return, so "
                    f"this one takes over only after {wait:g} s",
                    "restart it to take over now",
                )
        return proposal

    async def _give_way(self, conflicts: dict[int, str], event: Event) -> None:
        await self.remove_card()
        self._fire(event)
        await self.remove_instance()
        raise CardConflict(conflicts[min(conflicts)])

    async def _publish_card(self, card: Card, model: ModelFiles) -> None:
        if card != self._card:
            await self.remove_card()
        if self._card and not self._has_card:
            await asyncio.sleep(_CARD_GAP_SECS - self._secs_in_state)
            if self.serving and not self.has_instance:
                await self._publish_instance()
                await asyncio.sleep(INSTANCE_LEAD_SECS)
        if card.model_path != model.path:
            logger.info(
                "registering as '%s' from %s, which is how our peers name the same folder",
                *(printable(card.model_name), printable(card.model_path)),
            )
        # First, so that a call that fails half-way is undone too.
        self._fire(Event.PUBLISH)
        self._card = card
        self.own_card = CardSummary.expected(card, self.preview)
        try:
            await bounded(cards.add_card(self._endpoint, card, self.taints))
        except BadModelConfig as error:
            raise SidecarError(error, "add or correct that file, or --model-path") from None

    async def _publish_instance(self) -> None:
        # From here on there is something to undo, even if a call below fails half-way.
        self.has_instance = True
        if self.serving is None:
            assert self._card
            self.serving = spawn(self._serve(self._card.model_name))
            # Dynamo lists the instance in the background, and only Kubernetes would hide that.
            if not self.listed_only_when_ready:
                return
        await self._endpoint.add_instance()

    async def _update_taints(self, body: Any) -> dict[str, Any]:
        """POST /engine/update/model_taints on DYN_SYSTEM_PORT, as on the Rust sidecar."""
        taints = body.get("taints") if isinstance(body, dict) else None
        if not isinstance(taints, list) or not all(isinstance(taint, str) for taint in taints):
            raise ValueError('send {"taints": [...]} with a list of strings')
        if any(taint.startswith(_TOPOLOGY_TAINTS) for taint in taints):
            raise ValueError(f"taints that start with {_TOPOLOGY_TAINTS} are Dynamo's own")
        async with self._taints_lock:
            # A worker without a card has them in its next one.
            if self._has_card:
                await cards.set_taints(self._endpoint, set(taints))
            self.taints = set(taints)
        self._kept[_TAINTS_VARIABLE] = json.dumps(taints)
        return {"status": "ok", "taints": sorted(self.taints)}
