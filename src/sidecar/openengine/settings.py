"""The effective settings of an engine, once flags and its own report are put together."""

import math
from dataclasses import dataclass, field

from sidecar.common.address import ZmqAddress
from sidecar.common.vocabulary import Vocabulary
from sidecar.openengine.info import EngineInfo


@dataclass(frozen=True)
class Source:
    rank: int
    live: ZmqAddress
    replay: ZmqAddress | None = None
    topic: str = ""


@dataclass(frozen=True)
class Feed:
    """The KV event sources that this process collects."""

    sources: tuple[Source, ...]
    block_size: int
    # Who named the sources, for the log.
    origin: str
    # Set when other nodes' sidecars collect the remaining ranks: the engine id that they share.
    shared_as: str | None = None


@dataclass(frozen=True)
class EngineSettings:
    """The engine that requests go to, and the operator's choices about it."""

    engine: EngineInfo
    context_length: int
    multimodal: bool = False
    # The attention-DP ranks that the router is told of.
    ranks: int = 1
    kv_feed: Feed | None = None
    # The model card may count in blocks of another size than the engine's.
    card_block_size: int | None = None
    vocabulary: Vocabulary = field(default_factory=Vocabulary)
    allow_remote_media: bool = True
    # The name of the one that the frontend applies to our answers.
    reasoning_parser: str | None = None
    # With a default thinking mode, the frontend adds it to every chat and to nothing else.
    chats_are_marked: bool = False
    # The frontend may send tags for tools that no client has asked to have held to their schemas.
    holds_all_tools: bool = False
    # In a tag that a client has asked for, the tools that are not strict are held too.
    holds_lax_tools: bool = False
    max_compile_secs: float = math.inf
    endpoint_types: tuple[str, ...] = ()
    subagent_key: bytes | None = field(default=None, repr=False)

    @property
    def block_size(self) -> int | None:
        return self.kv_feed.block_size if self.kv_feed else self.engine.block_size

    @property
    def blocks_per_rank(self) -> int | None:
        return self.engine.server.capacity.total_kv_blocks // self.ranks or None

    def in_card_blocks(self, engine_blocks: int) -> int:
        if self.block_size and self.card_block_size:
            return engine_blocks * self.block_size // self.card_block_size
        return engine_blocks
