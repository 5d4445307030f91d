"""This worker's entries in Dynamo's discovery: its model card, and its instance."""

import asyncio
import json
import logging
import math
import os
import re
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from dynamo.llm import unregister_model, update_model_taints
from dynamo.runtime import Client

from sidecar.common.errors import SidecarError
from sidecar.config import Config
from sidecar.lifecycle.card import Card, register_card
from sidecar.lifecycle.conflicts import find_conflicts, find_warnings
from sidecar.lifecycle.model_files import ModelFiles
from sidecar.lifecycle.peers import CardWatch, Peers, Proposal, propose_card
from sidecar.lifecycle.runtime import RUNTIME_ENDED, Dynamo
from sidecar.openengine.settings import EngineSettings
from sidecar.serving.handler import Handler
from sidecar.serving.probe import PROBE_REQUEST

logger = logging.getLogger(__name__)

T = TypeVar("T")

# Hands the taints to the process that follows a restart.
TAINTS_VARIABLE = "_TRTLLM_SIDECAR_TAINTS"

_DISCOVERY_TIMEOUT_SECS = 10
_POLL_SECS = 0.02
# A frontend refuses a card that changes in place, so it must see the old one go.
_CARD_GAP_SECS = 1.5
# How long the winner of a tie waits for the other worker to give way.
_TIE_SECS = 3
_NO_SUCH_CARD = re.compile("Could not find key|bucket is not registered")
_NO_LEASE = re.compile(f"lease not found|Internal filesystem error: No such file|{RUNTIME_ENDED}")
_TOPOLOGY_TAINTS = "dynamo.topology/"


class CardConflict(SidecarError):
    """The frontend would send us no request. The text names the field and the remedy."""


class RegistrationLost(SidecarError):
    """Discovery has dropped all that this process registered, and only a new one can replace it."""


class CannotServe(SidecarError):
    """Dynamo could not open the endpoint, and a restart would only meet the same error."""


async def _bounded(call: Awaitable[T]) -> T:
    try:
        return await asyncio.wait_for(call, _DISCOVERY_TIMEOUT_SECS)
    except Exception as error:  # Dynamo raises plain ones
        if _NO_LEASE.search(str(error)):
            raise RegistrationLost("discovery no longer knows this worker's lease") from error
        raise


class Registration:
    """Owns what this worker has in discovery, on the event loop. The monitor drives it until the
    drain begins, and the shutdown from then on."""

    def __init__(
        self,
        config: Config,
        dynamo: Dynamo,
        handler: Handler,
        on_new_engine: Callable[[EngineSettings], Awaitable[None]],
    ) -> None:
        self.worker_id = dynamo.endpoint.connection_id()
        # The engine that requests go to.
        self.settings: EngineSettings | None = None
        self.taints: set[str] = set(json.loads(os.environ.get(TAINTS_VARIABLE, "[]")))
        self.warnings: list[str] = []
        # Whether a peer's card kept us out at the last attempt.
        self.in_conflict = False
        # Whether we have registered the instance. Whether others can see it is `listed`.
        self.has_instance = False
        # Done when Dynamo stops serving the endpoint.
        self.serving: asyncio.Future[Any] | None = None
        # Kubernetes discovery shows a pod's entries, even to itself, only while the pod is ready.
        self.listed_only_when_ready = config.discovery_backend == "kubernetes"
        self._config = config
        self._endpoint = dynamo.endpoint
        self._handler = handler
        # Awaited with each new engine, before requests go to it.
        self._on_new_engine = on_new_engine
        self._cards = CardWatch(dynamo.endpoint, config.discovery_backend)
        self._instances: Client | None = None
        self._topology: dict[str, str] = {}
        self._published: Proposal | None = None
        self._card_removed_at = -math.inf
        # Whether we have seen our card in discovery with no rival, so that it came first.
        self._accepted = False
        self._tied_since: float | None = None
        self._taints_lock = asyncio.Lock()
        dynamo.runtime.register_engine_route("update/model_taints", self._update_taints)

    def prepare(self, model: ModelFiles, topology: dict[str, str]) -> None:
        """Call this before `register`."""
        self._model = model
        self._topology = topology
        self._cards.open()

    @property
    def listed(self) -> bool:
        return bool(self._instances and self.worker_id in self._instances.instance_ids())

    async def register(self, settings: EngineSettings) -> None:
        self._instances = self._instances or await _bounded(self._endpoint.client())
        proposal = await self._propose(settings)
        known = self.settings
        if not (
            known
            and known.engine.is_same_engine(settings.engine)
            and known.card_block_size == proposal.settings.card_block_size
        ):
            await self._on_new_engine(proposal.settings)
            self.settings = proposal.settings
        await self._publish_card(proposal)
        if self.listed_only_when_ready:
            await self._publish_instance()
            return
        await _bounded(self._wait_until_accepted())
        await self._publish_instance()
        await _bounded(self._wait_until_listed())

    async def register_again(self) -> None:
        """On Kubernetes this writes all our entries anew, and other cards may have come first."""
        if self.listed_only_when_ready:
            self._accepted = False
        await self._publish_instance()

    async def _publish_instance(self) -> None:
        # From here on there is something to undo, even if a call below fails half-way.
        self.has_instance = True
        if self.serving is None:
            self.serving = self._start_serving()
            # Dynamo lists the instance in the background, and only Kubernetes would hide that.
            if not self.listed_only_when_ready:
                return
        await _bounded(self._endpoint.register_endpoint_instance())

    async def remove_instance(self) -> None:
        if self.has_instance:
            await _bounded(self._endpoint.unregister_endpoint_instance())
            self.has_instance = False

    async def remove_card(self) -> None:
        if self._published:
            self._accepted = False
            await _bounded(unregister_model(self._endpoint))
            self._published = None
            self._card_removed_at = time.monotonic()

    async def verify(self) -> None:
        """Asks discovery itself, since a watch says nothing when its server has gone."""
        if self.serving and self.serving.done():
            if error := self.serving.exception():
                raise CannotServe(str(error)) from error
            raise RegistrationLost("Dynamo's runtime has shut down")
        # There is no lease on Kubernetes, and the frontend too goes on without the API server.
        if self.listed_only_when_ready:
            return
        expected = self._published if self._accepted else None
        try:
            # With the taints that the card has already, this only reads it.
            async with self._taints_lock:
                await update_model_taints(self._endpoint, self.taints)
        except Exception as error:
            if not _NO_SUCH_CARD.search(str(error)):
                raise
            if expected and expected is self._published and self._accepted:
                self._published = None
                # No router can be sending to us, so the drain needs no grace period.
                self.has_instance = self.listed
                raise RegistrationLost(
                    "discovery has dropped this worker, as it does when a lease ends"
                ) from None

    async def settle_tie(self) -> None:
        """Workers that register at the same moment do not see each other's cards beforehand.
        All but the one with the lowest id give way."""
        if self._accepted or not self._published:
            return
        cards = await self._cards.read()
        visible = cards.pop(self.worker_id, None) is not None
        conflicts = find_conflicts(self._published.summary, cards)
        if not conflicts:
            self._tied_since = None
            if visible:
                self._accept(self._published, cards)
            return
        self._tied_since = self._tied_since or time.monotonic()
        # A rival that stays was there first, or is of a kind that never gives way.
        if min(conflicts) < self.worker_id or time.monotonic() > self._tied_since + _TIE_SECS:
            await self._give_way(conflicts)

    async def _propose(self, settings: EngineSettings) -> Proposal:
        if self._published and self._accepted and not self.listed_only_when_ready:
            # Our card has stayed in discovery, and keeps its place if it still fits the engine.
            earlier = {self.worker_id: self._published.summary}
            proposal = await propose_card(self._config, self._model, settings, earlier)
            if proposal.card == self._published.card:
                return proposal
        self._accepted = False
        peers = await self._cards.read()
        peers.pop(self.worker_id, None)
        proposal = await propose_card(self._config, self._model, settings, peers)
        self._log_changes(proposal.card)
        if conflicts := find_conflicts(proposal.summary, peers):
            await self._give_way(conflicts)
        self.in_conflict = False
        return proposal

    async def _give_way(self, conflicts: dict[int, str]) -> None:
        self._tied_since = None
        self.in_conflict = True
        await self.remove_card()
        await self.remove_instance()
        raise CardConflict(conflicts[min(conflicts)])

    def _accept(self, proposal: Proposal, peers: Peers) -> None:
        self._accepted = True
        self._cards.close()
        # The frontend keeps a peer's settings after that peer has gone, so these never expire.
        for warning in find_warnings(proposal.summary, peers):
            if warning not in self.warnings:
                self.warnings.append(warning)
                logger.warning("%s", warning)

    def _log_changes(self, card: Card) -> None:
        if not self._published:
            return
        for field in ("context_length", "block_size"):
            before = getattr(self._published.card, field)
            if before != getattr(card, field):
                logger.warning(
                    "the %s changed from %s to %s, so this worker registers again",
                    *(field.replace("_", " "), before, getattr(card, field)),
                )

    async def _wait_until_accepted(self) -> None:
        while not self._accepted:
            await self.settle_tie()
            await asyncio.sleep(0 if self._accepted else _POLL_SECS)

    async def _wait_until_listed(self) -> None:
        while not self.listed:
            await asyncio.sleep(_POLL_SECS)

    async def _publish_card(self, proposal: Proposal) -> None:
        config = self._config
        card = proposal.card
        if self._published and self._published.card != card:
            await self.remove_card()
        if self._accepted:
            return
        await asyncio.sleep(self._card_removed_at + _CARD_GAP_SECS - time.monotonic())
        if card.model_path != self._model.path:
            logger.info(
                "registering as '%s' from %s, which is how our peers name the same folder",
                *(card.model_name, card.model_path),
            )
        # Set first, so that a call that fails half-way is undone too.
        self._published = proposal
        await _bounded(register_card(self._endpoint, config, card, self.taints, self._topology))

    def _start_serving(self) -> "asyncio.Future[Any]":
        config = self._config
        canary = None
        # With a payload, Dynamo's /live would follow the endpoint even when the canary is off.
        if config.canary_enabled:
            canary = {**(config.health_check_payload or PROBE_REQUEST), "_HEALTH_CHECK": True}
        assert self._published
        logger.info("serving '%s' as %s", self._published.card.model_name, config.endpoint_path)
        serving = self._endpoint.serve_endpoint(self._handler.generate, health_check_payload=canary)
        return asyncio.ensure_future(serving)

    async def _update_taints(self, body: Any) -> dict[str, Any]:
        """POST /engine/update/model_taints on DYN_SYSTEM_PORT, as on the Rust sidecar."""
        taints = body.get("taints") if isinstance(body, dict) else None
        if not isinstance(taints, list) or not all(isinstance(taint, str) for taint in taints):
            raise ValueError('send {"taints": [...]} with a list of strings')
        if any(taint.startswith(_TOPOLOGY_TAINTS) for taint in taints):
            raise ValueError(f"taints that start with {_TOPOLOGY_TAINTS} are Dynamo's own")
        async with self._taints_lock:
            await update_model_taints(self._endpoint, set(taints))
            self.taints = set(taints)
        return {"status": "ok", "taints": sorted(self.taints)}
