"""The card that we propose. Where the operator's settings leave a choice, it is our peers' choice.

The frontend rejects a card with another context length or template, and keeps the parsers of the
first card that it saw. And a request must get the same answer from each worker. So only the first
worker of a fleet takes the model's own defaults.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sidecar.common import Role, printable
from sidecar.dynamo_io.cards import DEFAULT_BLOCK_SIZE, Card, Json
from sidecar.worker.config import Config, flag_of
from sidecar.worker.config.settings import MODEL, PEERS
from sidecar.worker.engine_settings import EngineSettings
from sidecar.worker.membership.card import make_card
from sidecar.worker.membership.conflicts import CardSummary
from sidecar.worker.model import ModelFiles
from sidecar.worker.model.defaults import FOUND_SETTINGS, ModelDefaults, with_tools_mark
from sidecar.worker.model.readers import HARMONY_THINKING, HARMONY_TOOLS, Notation, harmony_markers
from sidecar.worker.model.sources import ModelUnusable, fetch_files

ADOPTED_SETTINGS = (*FOUND_SETTINGS, "model_sampling", "context_length")


@dataclass
class Offer:
    """All that goes into a card and does not come from the engine."""

    model: ModelFiles
    defaults: ModelDefaults
    topology: dict[str, str]
    _marked: ModelFiles | None = None

    async def marked(self, config: Config) -> ModelFiles | None:
        """Made only when needed, since that takes a further process and a writable folder."""
        self._marked = self._marked or await with_tools_mark(config, self.model)
        return self._marked


@dataclass(frozen=True)
class Proposal:
    card: Card
    settings: EngineSettings
    # What Dynamo makes of the card's files, if that is known.
    preview: Json


async def propose(
    settings: EngineSettings, offer: Offer, peers: Iterable[CardSummary], *, is_own: bool = False
) -> Proposal:
    """With `is_own`, the only peer is our own last card."""
    model = offer.model
    path = model.path
    name = settings.config.model_name
    likeliest_first = sorted(peers, key=lambda peer: not peer.is_ours)
    for peer in likeliest_first:
        if peer.model_path == model.path or await _leads_to(model.folder, peer.model_path):
            path = peer.model_path
            # A name that is merely the path follows the path's spelling.
            if not settings.config.served_model_name and peer.model_name == path:
                name = path
            break
    # With KV events, the router must hash prompts in the engine's own blocks. Without them the
    # size is only a unit, and the default is the one that the Rust sidecar can join.
    sizes = (peer.block_size for peer in likeliest_first if peer.model_name == name)
    size = settings.kv_feed.block_size if settings.kv_feed else next(sizes, DEFAULT_BLOCK_SIZE)
    holds_all = settings.holds_all_tools or any(peer.holds_all_tools for peer in likeliest_first)
    role = settings.config.disaggregation_mode
    kind = "aggregated" if role is Role.AGGREGATED else role.value
    alike = (p for p in likeliest_first if (p.model_name, p.worker_type) == (name, kind))
    leader = next(alike, None)
    config = _with_defaults(settings, offer.defaults, leader, is_own=is_own)
    marks_tools = leader.marks_tools if leader else offer.defaults.refuses_tools
    marked = await offer.marked(config) if marks_tools else None
    settings = replace(
        settings,
        config=config,
        context_length=config.context_length or settings.context_length,
        card_block_size=size,
        holds_all_tools=holds_all,
        tools_mark=model.vocabulary.tools_mark if marked else None,
        notation=_notation(config, offer, leader),
    )
    amended = offer.defaults.amended if settings.notation.is_harmony else None
    files = marked or amended or model
    card = replace(make_card(settings, files, offer.topology), model_path=path, model_name=name)
    return Proposal(card, settings, files.card)


def _with_defaults(
    settings: EngineSettings, defaults: ModelDefaults, peer: CardSummary | None, *, is_own: bool
) -> Config:
    config = settings.config
    own: dict[str, Any] = {**defaults.settings, "model_sampling": True}
    chosen = dict(own)
    if peer and config.disaggregation_mode is not Role.PREFILL:
        chosen |= {name: peer.frontend_flags[flag_of(name)] for name in FOUND_SETTINGS}
    if peer and defaults.sampling:
        chosen["model_sampling"] = peer.has_model_sampling
    if peer and not is_own and 0 < peer.context_length < settings.context_length:
        chosen["context_length"] = peer.context_length
    chosen = {name: value for name, value in chosen.items() if not config.is_given(name)}
    sources = {n: MODEL if n in own and chosen[n] == own[n] else PEERS for n in chosen}
    return replace(config, **chosen, sources={**config.sources, **sources})


def _notation(config: Config, offer: Offer, peer: CardSummary | None) -> Notation:
    is_harmony = config.dyn_reasoning_parser == HARMONY_THINKING and bool(
        harmony_markers(offer.model.vocabulary)
    )
    if peer:
        # The frontend may have kept Dynamo's own parsers for gpt-oss.
        is_harmony &= bool(peer.notation and peer.notation.is_harmony)
    is_tried = config.dyn_tool_call_parser == offer.defaults.settings["dyn_tool_call_parser"]
    has_tags = is_tried and config.dyn_structural_tag is not None
    has_tags &= is_harmony or config.dyn_tool_call_parser != HARMONY_TOOLS
    return replace(offer.defaults.notation if has_tags else Notation(), is_harmony=is_harmony)


def adoption_warnings(config: Config) -> Iterator[str]:
    adopted = [name for name in ADOPTED_SETTINGS if config.sources[name] == PEERS]
    if shown := [f"{flag_of(name)} {_shown(getattr(config, name))}" for name in adopted]:
        yield (
            f"this worker has taken {', '.join(shown)} from its peers, in place of the model's "
            "own; for those, start the workers under a new DYN_NAMESPACE_WORKER_SUFFIX"
        )


def _shown(value: object) -> str:
    return printable(value, 80).lower()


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
