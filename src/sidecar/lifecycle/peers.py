"""The other workers on our endpoint, and the card with which we can join them."""

import asyncio
import json
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from dynamo._core import Endpoint, FpmEventSubscriber

from sidecar.config import Config
from sidecar.lifecycle.card import DEFAULT_BLOCK_SIZE, Card
from sidecar.lifecycle.conflicts import CardSummary
from sidecar.lifecycle.model_files import ModelFiles, ModelUnusable, fetch_files, preview_card
from sidecar.translate.request import Target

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


@dataclass(frozen=True)
class Proposal:
    """A card, the settings that go with it, and how it will look to others."""

    target: Target
    card: Card
    summary: CardSummary


class CardProposer:
    """Where the operator's settings leave a choice, makes the one that our peers have made."""

    def __init__(self, config: Config, model: ModelFiles) -> None:
        self._config = config
        self._model = model
        self._files = CardSummary.read(model.card)
        self._usable_paths = {config.model_path: True}

    async def propose(self, target: Target, peers: Peers) -> Proposal:
        config = self._config
        path = config.model_path
        name = config.model_name
        for peer in peers.values():
            if peer.files == self._files.files and await self._leads_to_our_files(peer.model_path):
                path = peer.model_path
                # A name that is merely the path follows the path's spelling.
                if not config.served_model_name and peer.model_name == path:
                    name = path
                break
        # With KV events, the router must hash prompts in the engine's own blocks. Without them
        # the size is only a unit, and the default is the one that earlier releases can join.
        sizes = (peer.block_size for peer in peers.values() if peer.model_name == name)
        size = target.kv_feed.block_size if target.kv_feed else next(sizes, DEFAULT_BLOCK_SIZE)
        target = replace(target, card_block_size=size)
        card = Card.of(target, path, name, self._model.endpoint_types)
        return Proposal(target, card, CardSummary.expected(card, config, self._model.card))

    async def _leads_to_our_files(self, path: str) -> bool:
        if path not in self._usable_paths:
            self._usable_paths[path] = False
            with suppress(OSError, ValueError, ModelUnusable):
                self._usable_paths[path] = await self._compare_files(path)
        return self._usable_paths[path]

    async def _compare_files(self, path: str) -> bool:
        folder = self._model.folder
        if not Path(path).is_dir():
            # Perhaps the Hugging Face id of the snapshot that we were given as a folder.
            return await _snapshot_of(path, folder)
        if folder.samefile(path):
            return True
        theirs = CardSummary.read(await preview_card(self._config, Path(path)))
        return (theirs.files, theirs.further_files) == (
            self._files.files,
            self._files.further_files,
        )


async def _snapshot_of(model_id: str, folder: Path) -> bool:
    in_its_cache = f"models--{model_id.replace('/', '--')}" in folder.resolve().parts
    return in_its_cache and folder.samefile(await fetch_files(model_id))
