"""A request that passed validation, and the interface of a token source."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from sidecar.fake_engine.grammar import Compiler
from sidecar.openengine.v1 import generation_pb2 as pb
from sidecar.openengine.v1 import kv_pb2


@dataclass
class Spec:
    request_id: str
    prompt: list[int]
    max_tokens: int
    min_tokens: int = 0
    outputs: int = 1
    sampling: pb.SamplingParams = field(default_factory=pb.SamplingParams)
    greedy: bool = True
    ignore_eos: bool = False
    stop_ids: frozenset[int] = frozenset()
    stop_texts: dict[str, list[int]] = field(default_factory=dict)
    include_stop: bool = False
    detokenize: bool = False
    output_top_n: int | None = None
    prompt_top_n: int | None = None
    salt: str = ""
    media: list[str] = field(default_factory=list)
    rank: int | None = None
    conversation: str = ""
    # The constraint's mode and text, until it has been compiled into `grammar`.
    guide: tuple[str, str] | None = None
    grammar: Any = None
    context_only: bool = False
    session: kv_pb2.KvSessionRef | None = None


class Sample(NamedTuple):
    token: int
    logprob: float | None = None
    rank: int = 1
    candidates: Sequence[tuple[int, float]] = ()


class Sampler(Protocol):
    def draw(self, generated: list[int]) -> Sample:
        """The token that follows the prompt and `generated`."""


class TokenSource(Protocol):
    blocking: bool
    vocab_size: int
    eos_id: int
    further_eos_ids: frozenset[int]
    compiler: Compiler

    def encode(self, text: str) -> list[int]: ...

    def decode(self, ids: Sequence[int]) -> str: ...

    def detokenizer(self) -> Callable[[int], str]:
        """Gives the text that each next token of an output adds. Special tokens add none."""

    def sampler(self, spec: Spec, index: int) -> Sampler: ...

    def score_prompt(self, spec: Spec) -> list[Sample]:
        """One sample for each prompt token after the first."""
