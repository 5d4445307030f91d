"""The other workers on our endpoint, and the card with which we can join them."""

import asyncio
import json
import time
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from dynamo.llm import FpmEventSubscriber
from dynamo.runtime import Client, Endpoint

from sidecar.common.role import Role
from sidecar.config import Config
from sidecar.lifecycle.card import DEFAULT_BLOCK_SIZE, Card
from sidecar.lifecycle.conflicts import CardSummary
from sidecar.lifecycle.model_files import ModelFiles
from sidecar.lifecycle.model_sources import ModelUnusable, fetch_files
from sidecar.openengine.settings import EngineSettings

# Dynamo does not say when the first listing is in. Kubernetes discovery holds it back for 0.5 s.
_FIRST_LISTING_SECS = {"kubernetes": 1.0}
_USUAL_FIRST_LISTING_SECS = 0.1
# A watch that has ended, with the lease for one, would show its last cards for ever.
_REOPEN_AFTER_SECS = 15

Peers = Mapping[int, CardSummary]


class CardWatch:
    """The cards on an endpoint, by worker id, our own included.

    Dynamo shows them only to a subscriber of the workers' forward-pass metrics, which in a large
    fleet is a lot of traffic. So the watch is open only while we join.
    """

    def __init__(self, endpoint: Endpoint, backend: str) -> None:
        self._endpoint = endpoint
        self._delay = _FIRST_LISTING_SECS.get(backend, _USUAL_FIRST_LISTING_SECS)
        self._subscriber: FpmEventSubscriber | None = None
        self._opened_at = 0.0

    def open(self) -> FpmEventSubscriber:
        if self._subscriber is None or time.monotonic() > self._opened_at + _REOPEN_AFTER_SECS:
            self.close()
            self._subscriber = FpmEventSubscriber(self._endpoint)
            self._subscriber.start_tracking()
            self._opened_at = time.monotonic()
        return self._subscriber

    async def read(self) -> dict[int, CardSummary]:
        subscriber = self.open()
        await asyncio.sleep(self._opened_at + self._delay - time.monotonic())
        cards = subscriber.get_model_cards()
        return {int(worker): CardSummary.read(json.loads(card)) for worker, card in cards.items()}

    def close(self) -> None:
        if self._subscriber:
            self._subscriber.shutdown()
            self._subscriber = None


class WorkersOfType:
    """Aggregated and decode workers share an endpoint, so only their cards tell them apart."""

    def __init__(self, endpoint: Endpoint, config: Config, role: Role) -> None:
        self._endpoint = endpoint
        self._role = role
        self._cards = CardWatch(endpoint, config.discovery_backend)
        self._instances: Client | None = None
        self._known: dict[int, CardSummary] = {}

    async def any_listed(self) -> bool:
        """Also brings the cards up to date."""
        self._instances = self._instances or await self._endpoint.client()
        listed = self._instances.instance_ids()
        # A worker that comes back may have another card.
        self._known = {worker: self._known[worker] for worker in listed if worker in self._known}
        if len(self._known) < len(set(listed)):
            with closing(self._cards):
                self._known = await self._cards.read()
        cards = (self._known[worker] for worker in listed if worker in self._known)
        return any(card.worker_type == self._role.value for card in cards)

    @property
    def aliases(self) -> set[tuple[str, ...]]:
        cards = self._known.values()
        return {card.aliases for card in cards if card.worker_type == self._role.value}

    def thinks_first(self) -> str | None:
        """The reasoning parser for which each of them can continue a thought, if there is one."""
        listed = self._instances.instance_ids() if self._instances else []
        if not all(worker in self._known for worker in listed):
            return None
        cards = (self._known[worker] for worker in listed)
        parsers = {card.thinks_first for card in cards if card.worker_type == self._role.value}
        return parsers.pop() if len(parsers) == 1 else None


@dataclass(frozen=True)
class Proposal:
    """A card, the settings that go with it, and how it will look to others."""

    settings: EngineSettings
    card: Card
    summary: CardSummary


async def propose_card(
    config: Config, model: ModelFiles, settings: EngineSettings, peers: Peers
) -> Proposal:
    """Where the operator's settings leave a choice, makes the one that our peers have made."""
    path = model.path
    name = config.model_name
    likeliest_first = sorted(peers.values(), key=lambda peer: not peer.compares_cards)
    for peer in likeliest_first:
        if peer.model_path == model.path or await _leads_to(model.folder, peer.model_path):
            path = peer.model_path
            # A name that is merely the path follows the path's spelling.
            if not config.served_model_name and peer.model_name == path:
                name = path
            break
    # With KV events, the router must hash prompts in the engine's own blocks. Without them the
    # size is only a unit, and the default is the one that earlier releases can join.
    sizes = (peer.block_size for peer in likeliest_first if peer.model_name == name)
    size = settings.kv_feed.block_size if settings.kv_feed else next(sizes, DEFAULT_BLOCK_SIZE)
    settings = replace(settings, card_block_size=size)
    card = Card.of(settings, path, name, model.endpoint_types)
    return Proposal(settings, card, CardSummary.expected(card, config, model.card))


async def _leads_to(folder: Path, path: str) -> bool:
    """Only the very same folder counts. A card says nothing of the weights, so a folder with
    equal checksums may hold a fine-tune."""
    with suppress(OSError, ValueError, ModelUnusable):
        if Path(path).is_dir():
            return folder.samefile(path)
        # Perhaps the Hugging Face id of the snapshot that we were given as a folder.
        if f"models--{path.replace('/', '--')}" in folder.resolve().parts:
            return folder.samefile(await fetch_files(path))
    return False
