"""How two model cards compare.

The frontend keeps the first card that it sees for a model, and sends no request to a worker
whose card has another checksum. Only its own log says so.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from posixpath import basename
from typing import Any

import msgspec

from sidecar.common import Role, printable, worker_name
from sidecar.dynamo_io.cards import DEFAULT_BLOCK_SIZE, Card, Json
from sidecar.worker.config.values import holds_all_tools
from sidecar.worker.membership.card import (
    MARKS_TOOLS_KEY,
    NOTATION_KEY,
    OURS_KEY,
    SAMPLING_KEY,
    THINKS_FIRST_KEY,
)
from sidecar.worker.model.readers import HARMONY_STAND_INS, HARMONY_THINKING, Notation

_FILE_SLOTS = {
    "model_info": "config.json",
    "tokenizer": "tokenizer file",
    "prompt_formatter": "tokenizer_config.json",
    "chat_template_file": "chat template",
    "gen_config": "generation_config.json",
}
_ROLL_OUT = "or start this worker under a new DYN_NAMESPACE_WORKER_SUFFIX"


@dataclass(frozen=True)
class CardSummary:
    """The part of a card, ours or a peer's, that must or should be the same in a fleet."""

    model_path: str
    model_name: str
    worker_type: str
    endpoint_types: tuple[str, ...]
    context_length: int
    block_size: int
    # Checksums, by what the file is. The further ones are in a card only if its worker hosts them.
    files: Mapping[str, str]
    further_files: Mapping[str, str]
    aliases: tuple[str, ...]
    router: Json
    # Outside the checksum. The frontend applies those of the first card to every worker.
    frontend_flags: Mapping[str, object]
    # A sidecar of ours never registers against an earlier card, and rewrites constraints as we do.
    is_ours: bool
    # The reasoning parser for which the worker lets the model think before a constraint.
    thinks_first: str | None
    holds_all_tools: bool
    has_model_sampling: bool
    marks_tools: bool
    # None for a worker that leaves the whole answer to the frontend.
    notation: Notation | None
    taints: frozenset[str]
    # The worker's zone or rack, if KV transfers must stay inside one.
    transfer_domain: str | None

    @classmethod
    def read(cls, card: Json) -> "CardSummary":
        runtime = card.get("runtime_config") or {}
        data = runtime.get("runtime_data") or {}
        places = runtime.get("topology_domains") or {}
        name = card.get("display_name", "")
        types = (kind.strip().lower() for kind in str(card.get("model_type", "")).split("|"))
        notation = msgspec.convert(data.get(NOTATION_KEY), Notation | None)
        parsers: tuple[Any, Any] = runtime.get("tool_call_parser"), runtime.get("reasoning_parser")
        if notation and notation.is_harmony:
            meant = {stand_in: name for name, stand_in in HARMONY_STAND_INS.items()}
            parsers = meant.get(parsers[0], parsers[0]), HARMONY_THINKING
        return cls(
            model_path=card.get("source_path") or name,
            model_name=name,
            worker_type=card.get("worker_type") or "aggregated",
            endpoint_types=tuple(sorted(filter(None, types))),
            context_length=runtime.get("context_length") or card.get("context_length") or 0,
            block_size=card.get("kv_cache_block_size") or DEFAULT_BLOCK_SIZE,
            files={label: _checksum(card.get(slot)) for slot, label in _FILE_SLOTS.items()},
            further_files={
                basename(file.get("path", "")): _checksum(file)
                for file in card.get("extra_files") or ()
            },
            aliases=tuple(card.get("aliases") or ()),
            router=dict(_leaves(card.get("router_config") or {})),
            frontend_flags={
                "--dyn-tool-call-parser": parsers[0],
                "--dyn-reasoning-parser": parsers[1],
                "--dyn-default-thinking-mode": data.get("default_thinking_mode"),
                "--dyn-structural-tag": dict(_leaves(runtime.get("structural_tag") or {})) or None,
                "--exclude-tools-when-tool-choice-none": runtime.get(
                    "exclude_tools_when_tool_choice_none", True
                ),
            },
            is_ours=data.get(OURS_KEY) is True,
            thinks_first=data.get(THINKS_FIRST_KEY),
            holds_all_tools=holds_all_tools(runtime.get("structural_tag")),
            has_model_sampling=data.get(SAMPLING_KEY) is True,
            marks_tools=data.get(MARKS_TOOLS_KEY) is True,
            notation=notation,
            taints=frozenset(runtime.get("taints") or ()),
            transfer_domain=places.get(runtime.get("kv_transfer_domain")),
        )

    @classmethod
    def expected(cls, card: Card, preview: Json) -> "CardSummary":
        """What our peers will read. `preview` is a card that Dynamo has made of our files, aliases
        and router settings. While it is empty, those are not compared."""
        ours = {
            "source_path": card.model_path,
            "display_name": card.model_name,
            "worker_type": None if card.role is Role.AGGREGATED else card.role.value,
            "model_type": "prefill" if card.role is Role.PREFILL else "|".join(card.endpoint_types),
            "kv_cache_block_size": card.block_size,
            "runtime_config": card.runtime,
        }
        return cls.read({**preview, **ours})

    def serves_with(self, other: "CardSummary") -> bool:
        """Whether the frontend takes the two for workers of the same kind."""
        return (self.model_name, self.worker_type) == (other.model_name, other.worker_type)


PeerCards = Mapping[int, CardSummary]


def summaries(cards: Mapping[int, Json]) -> dict[int, CardSummary]:
    return {worker: CardSummary.read(card) for worker, card in cards.items()}


def _leaves(section: Json) -> Iterator[tuple[str, object]]:
    for key, value in section.items():
        if isinstance(value, dict):
            yield from _leaves(value)
        elif value is not None:
            yield key, value


def _checksum(entry: object) -> str:
    """Each kind of file nests its description in another way."""
    if not isinstance(entry, dict):
        return "none"
    if "checksum" in entry:
        return str(entry["checksum"])
    return next((_checksum(value) for value in entry.values() if isinstance(value, dict)), "none")


def _versus(field: str, ours: object, theirs: object) -> str:
    def show(value: object) -> str:
        if isinstance(value, tuple):
            return printable(",".join(value), 120) or "none"
        return "unset" if value is None else printable(value, 120)

    return f"{printable(field, 120)} is {show(ours)} here and {show(theirs)} there"


def _copy(flag: str) -> str:
    return f"copy that worker's {flag}"


def _file_differences(ours: Mapping[str, str], theirs: Mapping[str, str]) -> Iterator[str]:
    for name in sorted({*ours, *theirs}):
        mine = ours.get(name, "none")
        other = theirs.get(name, "none")
        if mine != other:
            yield _versus(f"the checksum of {name}", mine[:19], other[:19])


def _conflicts(ours: CardSummary, peer: CardSummary) -> Iterator[tuple[str, str]]:
    """Each difference that the frontend rejects, with what to do about it."""
    if ours.context_length != peer.context_length:
        difference = _versus("the context length", ours.context_length, peer.context_length)
        yield difference, f"pass --context-length {peer.context_length}"
    if ours.block_size != peer.block_size:
        difference = _versus("the KV block size", ours.block_size, peer.block_size)
        yield difference, "pass --disable-kv-events or give both engines one tokens_per_block"
    if ours.model_path != peer.model_path:
        yield _versus("the model path", ours.model_path, peer.model_path), _copy("--model-path")
    if set(ours.files.values()) == {"none"}:
        return
    for difference in _file_differences(ours.files, peer.files):
        template = "chat template" in difference
        remedy = _copy("--custom-jinja-template") if template else "use the same model files"
        yield difference, remedy
    hosted_by_both = ours.further_files and peer.further_files
    for difference in _file_differences(ours.further_files, peer.further_files):
        unless = "" if hosted_by_both else " and set DYN_SYSTEM_PORT on both workers or on neither"
        yield difference, f"use the same model files{unless}"
    if ours.aliases != peer.aliases:
        yield _versus("the list of aliases", ours.aliases, peer.aliases), _copy("--model-aliases")
    keys = {*ours.router, *peer.router} if ours.router and peer.router else {"router_mode"}
    for key in sorted(keys):
        if ours.router.get(key) != peer.router.get(key):
            difference = _versus(key, ours.router.get(key), peer.router.get(key))
            yield difference, _copy("--router-mode and other router flags")


def _find_conflict(ours: CardSummary, peer: CardSummary, peer_id: int) -> str | None:
    """Why we would get no request beside this peer, and the remedy."""
    if ours.model_name != peer.model_name and ours.model_path != peer.model_path:
        return (
            f"worker {worker_name(peer_id)} serves another model, "
            f"'{printable(peer.model_name, 120)}', on this endpoint; "
            "give each model its own --namespace"
        )
    if not ours.serves_with(peer):
        return None
    if ours.endpoint_types == peer.endpoint_types:
        found = list(_conflicts(ours, peer))[:5]
    elif ours.worker_type == "decode":
        # With two kinds of decode worker, the frontend stops serving the model at all.
        difference = _versus("--endpoint-types", ours.endpoint_types, peer.endpoint_types)
        found = [(difference, _copy("--endpoint-types"))]
    else:
        found = []
    if not found:
        return None
    differences = "; ".join(difference for difference, _ in found)
    remedies = " and ".join(dict.fromkeys(remedy for _, remedy in found))
    return (
        f"the model card conflicts with that of worker {worker_name(peer_id)}: {differences}. "
        f"To join that worker, {remedies}; or stop the workers with that card, {_ROLL_OUT}"
    )


def sort_peers(ours: CardSummary, peers: PeerCards) -> tuple[list[int], dict[int, str]]:
    """Those with our card, and those in conflict with it."""
    found = {worker: _find_conflict(ours, peer, worker) for worker, peer in peers.items()}
    alike = [worker for worker in peers if not found[worker] and ours.serves_with(peers[worker])]
    return alike, {worker: conflict for worker, conflict in found.items() if conflict}


def find_conflicts(ours: CardSummary, peers: PeerCards) -> dict[int, str]:
    """The peers that keep us out, each with the reason.

    Where peers disagree, the frontend has rejected some, and does not say which. It has
    rejected no sidecar of ours, since those never register against an earlier card. Among other
    workers we go with the greater number.
    """
    alike, conflicts = sort_peers(ours, peers)
    if not alike or not conflicts:
        return conflicts
    theirs_vouched = any(peers[worker].is_ours for worker in conflicts)
    ours_vouched = any(peers[worker].is_ours for worker in alike)
    if not theirs_vouched and (ours_vouched or len(alike) >= len(conflicts)):
        return {}
    note = f"the peers disagree, and worker {worker_name(min(alike))} has this worker's card; but "
    return {worker: note + conflict for worker, conflict in conflicts.items()}


def find_warnings(ours: CardSummary, peers: PeerCards) -> Iterator[str]:
    """For a worker that has joined these peers."""
    _, conflicts = sort_peers(ours, peers)
    if conflicts:
        yield (
            f"the model card of worker {worker_name(min(conflicts))} conflicts with the card of "
            "this worker and its other peers. The frontend accepts only one of the two cards; "
            "stop the workers with the wrong card"
        )
    for worker in peers.keys() - conflicts.keys():
        yield from _ignored_differences(ours, peers[worker])


def _ignored_differences(ours: CardSummary, peer: CardSummary) -> Iterator[str]:
    """Differences that the frontend accepts, although they do not do what the operator meant."""
    if not ours.serves_with(peer) or ours.worker_type == "prefill":
        return
    if ours.endpoint_types != peer.endpoint_types:
        difference = _versus("--endpoint-types", ours.endpoint_types, peer.endpoint_types)
        yield f"a peer differs: {difference}, so a route is served only by workers that list it"
        return
    for flag, theirs in peer.frontend_flags.items():
        if ours.frontend_flags[flag] != theirs:
            yield (
                f"a peer differs: {_versus(flag, ours.frontend_flags[flag], theirs)}. The frontend "
                "keeps the first worker's value for all workers; restart the frontend once all "
                f"agree, {_ROLL_OUT}"
            )
