"""A request that passed validation, and what a source of tokens works with.

Guided decoding uses the xgrammar library, as TensorRT-LLM does. That is imported at the first
guided request, since it loads PyTorch.
"""

import importlib
import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from sidecar.openengine.v1 import generation_pb2 as pb
from sidecar.openengine.v1 import kv_pb2

# A sidecar sends these at any time. They are served alike, but take no fault and are kept apart.
CHECK_PREFIX = "check-"
OWN_PREFIXES = "health-", CHECK_PREFIX


def has_xgrammar() -> bool:
    return importlib.util.find_spec("xgrammar") is not None


def _xgrammar() -> Any:
    return importlib.import_module("xgrammar")


class Compiler:
    def __init__(self, describe_vocabulary: Callable[[Any], Any]) -> None:
        """`describe_vocabulary` is given xgrammar's TokenizerInfo class, and makes one."""
        self._describe_vocabulary = describe_vocabulary

    @cached_property
    def _compiler(self) -> Any:
        xgrammar = _xgrammar()
        return xgrammar.GrammarCompiler(self._describe_vocabulary(xgrammar.TokenizerInfo))

    def compile(self, mode: str, guide: str) -> Any:
        """Raises RuntimeError with xgrammar's own text."""
        compiler = self._compiler
        if mode == "json_object":
            return compiler.compile_builtin_json_grammar()
        compile_guide = {
            "json_schema": compiler.compile_json_schema,
            "regex": compiler.compile_regex,
            "ebnf_grammar": compiler.compile_grammar,
            "structural_tag": compiler.compile_structural_tag,
        }
        return compile_guide[mode](guide)


class Matcher:
    """One output's place in its grammar."""

    def __init__(self, grammar: Any) -> None:
        xgrammar = _xgrammar()
        self._matcher = xgrammar.GrammarMatcher(grammar)
        self._allowed = xgrammar.allocate_token_bitmask(1, grammar.tokenizer_info.vocab_size)
        self._accepted = 0

    def mask(self, logits: Any, generated: list[int]) -> None:
        """Rule out, in place, every token that cannot follow `generated`."""
        matcher = self._matcher
        for token in generated[self._accepted :]:
            if not matcher.is_terminated() and not matcher.accept_token(token):
                raise GuideBroken(f"failed to accept last new token: {token}.")
        self._accepted = len(generated)
        if not matcher.is_terminated():
            matcher.fill_next_token_bitmask(self._allowed)
            _xgrammar().apply_token_bitmask_inplace(logits, self._allowed)
        if not logits.isfinite().any():
            raise GuideBroken("reached a grammar state with no valid token.")


class GuideBroken(Exception):
    pass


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

    def zero_layer(self, number: int | None) -> None:
        """Makes that layer of the model add nothing. None mends it."""

    def score_prompt(self, spec: Spec) -> list[Sample]:
        """One sample for each prompt token after the first."""
