"""This worker's entries in Dynamo's discovery: its model card, and its instance."""

import asyncio
import json
import logging
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from sidecar.common import FAST_POLL_SECS, REPLY_SECS, Role, SidecarError, printable
from sidecar.common.tasks import spawn
from sidecar.dynamo_io import cards
from sidecar.dynamo_io.cards import Card, CardWatch, Json
from sidecar.dynamo_io.errors import BadModelConfig, LeaseLost, NoSuchCard, bounded
from sidecar.dynamo_io.runtime import Endpoint
from sidecar.worker.config import Config
from sidecar.worker.engine_settings import EngineSettings
from sidecar.worker.membership.conflicts import (
    CardSummary,
    Peers,
    find_conflicts,
    find_warnings,
    summaries,
)
from sidecar.worker.membership.peers import propose_card
from sidecar.worker.model.files import ModelFiles
from sidecar.worker.requests.handler import Handler
from sidecar.worker.requests.inflight import PROBE_REQUEST

logger = logging.getLogger(__name__)

# These outlast a restart in place: the taints, a cordon, and whether peers with another card came
# first.
CORDON_VARIABLE = "_TRTLLM_SIDECAR_CORDONED"
_TAINTS_VARIABLE = "_TRTLLM_SIDECAR_TAINTS"
_YIELDED_VARIABLE = "_TRTLLM_SIDECAR_YIELDED"
KEPT_VARIABLES = (CORDON_VARIABLE, _TAINTS_VARIABLE, _YIELDED_VARIABLE)

# A frontend refuses a card that changes in place, so it must see the old one go.
_CARD_GAP_SECS = 1.5
# How long the winner of a tie waits for the other worker to give way.
_TIE_SECS = REPLY_SECS / 2
# For a worker to start again after its drain, which takes a few seconds.
RESTART_SECS = 30
_TOPOLOGY_TAINTS = "dynamo.topology/"


class CardConflict(SidecarError):
    """The frontend would send us no request. The text names the field and the remedy."""


class Registration:
    """Owns what this worker has in discovery, on the event loop. The monitor drives it until the
    drain begins, and the shutdown from then on."""

    def __init__(
        self,
        config: Config,
        endpoint: Endpoint,
        handler: Handler,
        on_new_engine: Callable[[EngineSettings], Awaitable[None]],
        kept: dict[str, str],
    ) -> None:
        self._kept = kept
        self.worker_id = endpoint.worker_id
        # The engine that requests go to.
        self.settings: EngineSettings | None = None
        self.taints: set[str] = set(json.loads(kept.get(_TAINTS_VARIABLE, "[]")))
        self.warnings: list[str] = []
        self.router_warning: str | None = None
        self._has_logged_router = False
        # Dynamo's card for our files: from the model's trial, or else the first that we register.
        self.preview: Json = {}
        # The card that we have in discovery, or had there last.
        self.own_card: CardSummary | None = None
        # Whether a peer's card kept us out at the last attempt.
        self.in_conflict = False
        # Whether we have registered the instance. Whether others can see it is `listed`.
        self.has_instance = False
        # Done when Dynamo stops serving the endpoint.
        self.serving: asyncio.Future[None] | None = None
        # Kubernetes discovery shows a pod's entries, even to itself, only while the pod is ready.
        self.listed_only_when_ready = config.discovery_backend == "kubernetes"
        self._config = config
        self._endpoint = endpoint
        self._handler = handler
        # Awaited with each new engine, before requests go to it.
        self._on_new_engine = on_new_engine
        self._cards = CardWatch(endpoint)
        self._topology: dict[str, str] = {}
        self._published: Card | None = None
        self._card_removed_at = -math.inf
        # Whether we have seen our card in discovery with no rival, so that it came first.
        self._accepted = False
        self._tied_since: float | None = None
        self._has_yielded = bool(kept.get(_YIELDED_VARIABLE))
        # The first and the latest look that has shown none of the peers that we yielded to.
        self._alone_since = -math.inf
        self._last_alone_at = -math.inf
        self._taints_lock = asyncio.Lock()
        handler.on_routed = self._note_router
        endpoint.runtime.add_route("update/model_taints", self._update_taints)

    def prepare(self, model: ModelFiles, topology: dict[str, str]) -> None:
        """Call this before `register`."""
        self._model = model
        self.preview = model.card
        self._topology = topology

    @property
    def listed(self) -> bool:
        return self._endpoint.lists_us

    async def register(self, settings: EngineSettings) -> None:
        await self._endpoint.watch()
        card, settings = await self._propose(settings)
        known = self.settings
        if not (
            known
            and known.engine.is_same_engine(settings.engine)
            and known.card_block_size == settings.card_block_size
        ):
            await self._on_new_engine(settings)
            self.settings = settings
        await self._publish_card(card)
        if self.listed_only_when_ready:
            await self._publish_instance()
            return
        await bounded(self._wait_until_accepted())
        await self._publish_instance()
        await bounded(self._wait_until_listed())

    async def register_again(self) -> None:
        """On Kubernetes this writes all our entries anew, and other cards may have come first."""
        if self.listed_only_when_ready:
            self._accepted = False
        await self._publish_instance()

    async def _publish_instance(self) -> None:
        # From here on there is something to undo, even if a call below fails half-way.
        self.has_instance = True
        if self.serving is None:
            assert self._published
            self.serving = spawn(self._serve(self._published.model_name))
            # Dynamo lists the instance in the background, and only Kubernetes would hide that.
            if not self.listed_only_when_ready:
                return
        await self._endpoint.add_instance()

    async def remove_instance(self) -> None:
        if self.has_instance:
            await self._endpoint.remove_instance()
            self.has_instance = False

    async def remove_card(self) -> None:
        if self._published:
            self._accepted = False
            await cards.remove_card(self._endpoint)
            self._published = None
            self._card_removed_at = time.monotonic()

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
        expected = self._published if self._accepted else None
        try:
            async with self._taints_lock:
                await cards.set_taints(self._endpoint, self.taints)
        except NoSuchCard:
            if expected and expected is self._published and self._accepted:
                self._published = None
                # No router can be sending to us, so the drain needs no grace period.
                self.has_instance = self.listed
                raise LeaseLost(
                    "discovery has dropped this worker, as it does when a lease ends"
                ) from None

    async def settle_tie(self) -> None:
        """Workers that register at the same moment do not see each other's cards beforehand.
        All but the one with the lowest id give way."""
        if self._accepted or not self._published:
            return
        found = await self._cards.read()
        own = found.pop(self.worker_id, None)
        self.preview = self.preview or own or {}
        ours = CardSummary.expected(self._published, self.preview)
        peers = summaries(found)
        if not (conflicts := find_conflicts(ours, peers)):
            self._tied_since = None
            if own:
                self._accept(ours, peers)
            return
        self._tied_since = self._tied_since or time.monotonic()
        # A rival that stays was there first, or is of a kind that never gives way.
        if min(conflicts) < self.worker_id or time.monotonic() > self._tied_since + _TIE_SECS:
            await self._give_way(conflicts)

    async def _propose(self, settings: EngineSettings) -> tuple[Card, EngineSettings]:
        ours = self._config, self._model, settings, self._topology
        if self._published and self._accepted and not self.listed_only_when_ready:
            # Our card has stayed in discovery, and keeps its place if it still fits the engine.
            earlier = {self.worker_id: CardSummary.expected(self._published, self.preview)}
            if (proposal := await propose_card(*ours, earlier))[0] == self._published:
                return proposal
        self._accepted = False
        peers = summaries(await self._cards.read())
        peers.pop(self.worker_id, None)
        card, settings = await propose_card(*ours, peers)
        if self._published not in (None, card):
            logger.warning("the engine's limits have changed, so this worker registers again")
        if conflicts := find_conflicts(CardSummary.expected(card, self.preview), peers):
            self._set_yielded(True)
            await self._give_way(conflicts)
        if self._has_yielded and all(peer.model_name != card.model_name for peer in peers.values()):
            self._refuse_early_takeover()
        self._set_yielded(False)
        return card, settings

    def _set_yielded(self, has_yielded: bool) -> None:
        self.in_conflict = self._has_yielded = has_yielded
        self._last_alone_at = -math.inf
        self._kept[_YIELDED_VARIABLE] = "1" if has_yielded else ""

    def _refuse_early_takeover(self) -> None:
        """Peers that have lost their leases drain and restart, and must find their place free.
        We wait only for peers that we have seen."""
        wait = self._config.drain_timeout_secs + RESTART_SECS
        now = time.monotonic()
        # They may have come and gone while our engine, or discovery, was away.
        if now > self._last_alone_at + 2 * REPLY_SECS:
            self._alone_since = now
        self._last_alone_at = now
        if now < self._alone_since + wait:
            self.in_conflict = True
            raise CardConflict(
                "the workers with the conflicting model card have gone, but may return, so this "
                f"one takes over only after {wait:g} s; restart it to take over now"
            )

    async def _give_way(self, conflicts: dict[int, str]) -> None:
        self._tied_since = None
        self.in_conflict = True
        await self.remove_card()
        await self.remove_instance()
        raise CardConflict(conflicts[min(conflicts)])

    def _accept(self, ours: CardSummary, peers: Peers) -> None:
        self._accepted = True
        self.own_card = ours
        self._cards.close()
        # The frontend keeps a peer's settings after that peer has gone, so these never expire.
        for warning in find_warnings(ours, peers):
            if warning not in self.warnings:
                self.warnings.append(warning)
                logger.warning("%s", warning)

    async def _wait_until_accepted(self) -> None:
        while not self._accepted:
            await self.settle_tie()
            await asyncio.sleep(0 if self._accepted else FAST_POLL_SECS)

    async def _wait_until_listed(self) -> None:
        while not self.listed:
            await asyncio.sleep(FAST_POLL_SECS)

    async def _publish_card(self, card: Card) -> None:
        if self._published and self._published != card:
            await self.remove_card()
        if self._accepted:
            return
        await asyncio.sleep(self._card_removed_at + _CARD_GAP_SECS - time.monotonic())
        if card.model_path != self._model.path:
            logger.info(
                "registering as '%s' from %s, which is how our peers name the same folder",
                *(printable(card.model_name), printable(card.model_path)),
            )
        # Set first, so that a call that fails half-way is undone too.
        self._published = card
        self.own_card = CardSummary.expected(card, self.preview)
        try:
            await bounded(cards.add_card(self._endpoint, card, self.taints))
        except BadModelConfig as error:
            raise SidecarError(error, "add or correct that file, or --model-path") from None

    async def _serve(self, name: str) -> None:
        config = self._config
        canary = None
        # With a payload, Dynamo's /live would follow the endpoint even when the canary is off.
        if config.canary_enabled:
            canary = {**(config.health_check_payload or PROBE_REQUEST), "_HEALTH_CHECK": True}
        logger.info("serving '%s' as %s", name, config.endpoint_path)
        with suppress(LeaseLost):  # `verify` reports it
            await self._endpoint.serve(self._handler.generate, health_check_payload=canary)

    def _note_router(self, is_kv: bool) -> None:
        config = self._config
        is_confined = self._topology and config.kv_transfer_enforcement == "required"
        is_leg = config.disaggregation_mode is not Role.AGGREGATED
        if is_kv or not (self.taints or (is_confined and is_leg)):
            self.router_warning = None
            return
        self.router_warning = (
            "requests come from a router that ignores this worker's "
            f"{'taints' if self.taints else 'required topology'}; start the frontends with "
            "--router-mode kv"
        )
        if not self._has_logged_router:
            self._has_logged_router = True
            logger.warning("%s", self.router_warning)

    async def _update_taints(self, body: Any) -> dict[str, Any]:
        """POST /engine/update/model_taints on DYN_SYSTEM_PORT, as on the Rust sidecar."""
        taints = body.get("taints") if isinstance(body, dict) else None
        if not isinstance(taints, list) or not all(isinstance(taint, str) for taint in taints):
            raise ValueError('send {"taints": [...]} with a list of strings')
        if any(taint.startswith(_TOPOLOGY_TAINTS) for taint in taints):
            raise ValueError(f"taints that start with {_TOPOLOGY_TAINTS} are Dynamo's own")
        async with self._taints_lock:
            # A worker without a card has them in its next one.
            if self._published:
                await cards.set_taints(self._endpoint, set(taints))
            self.taints = set(taints)
        self._kept[_TAINTS_VARIABLE] = json.dumps(taints)
        return {"status": "ok", "taints": sorted(self.taints)}
