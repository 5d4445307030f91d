"""Guided decoding, with the xgrammar library that TensorRT-LLM uses.

It is imported at the first guided request, since it loads PyTorch.
"""

import importlib
import importlib.util
from collections.abc import Callable
from functools import cached_property
from typing import Any


def is_installed() -> bool:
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
