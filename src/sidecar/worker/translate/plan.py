"""A Generate call as it is built and sent, with what reading its answer needs to know."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sidecar.openengine.call import MAX_MESSAGE_BYTES, Metadata
from sidecar.openengine.v1 import generation_pb2 as pb
from sidecar.worker.model.tokenizer import Detokenizer
from sidecar.worker.translate.errors import rejection
from sidecar.worker.translate.guided import Guidance
from sidecar.worker.translate.markers import Markers


@dataclass(frozen=True)
class PrefillFigures:
    """What a decode leg's answer reports, and only its prefill knows."""

    cached_tokens: int | None = None
    prompt_logprobs: Sequence[Any] | None = None


@dataclass(frozen=True)
class Expectation:
    """What reading the answer needs to know about the request."""

    request_id: str
    prompt_tokens: int
    max_tokens: int
    min_tokens: int = 0
    choices: int = 1
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    # The frontend ends a choice by itself on any of these.
    stop_ids: frozenset[int] = frozenset()
    # Stop ids that come from the model rather than the caller: they are no stop reason.
    eos_ids: frozenset[int] = frozenset()
    ignore_eos: bool = False
    # The caller's stop ids, which are no part of the answer unless it asks for that.
    trimmed_ids: frozenset[int] = frozenset()
    # Stop ids that the caller gave as text.
    stop_names: Mapping[int, str] = field(default_factory=dict)
    stop_strings: tuple[str, ...] = ()
    # Makes one for each choice. Without any, stop strings are sought in the engine's own text.
    detokenizer: Callable[[], Detokenizer | None] = lambda: None
    # It takes the place of the salt in the request.
    own_salt: str | None = None
    markers: Markers | None = None
    guidance: Guidance = field(default_factory=Guidance)
    # Set on a decode leg.
    prefill: PrefillFigures | None = None

    @property
    def prompt_logprob_entries(self) -> int:
        return (
            0 if self.prompt_logprobs is None else self.prompt_tokens * (self.prompt_logprobs + 1)
        )


@dataclass(frozen=True)
class Plan:
    payload: bytes
    metadata: Metadata
    expectation: Expectation
    salt: str | None = None


@dataclass(frozen=True)
class Draft:
    """The call for a whole request. A leg of a handoff may still amend the message."""

    message: pb.GenerateRequest
    metadata: Metadata
    expectation: Expectation

    def plan(self) -> Plan:
        if salt := self.expectation.own_salt:
            self.message.kv.cache_salt = salt
        sent_salt = self.message.kv.cache_salt or None
        return Plan(serialize(self.message), self.metadata, self.expectation, sent_salt)


def serialize(message: pb.GenerateRequest) -> bytes:
    payload = message.SerializeToString()
    if len(payload) > MAX_MESSAGE_BYTES:
        raise rejection(
            f"the request has {len(payload)} bytes and the engine takes at most "
            f"{MAX_MESSAGE_BYTES}",
            "send less, or pass media by http URL",
        )
    return payload
