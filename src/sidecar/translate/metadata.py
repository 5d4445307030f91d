"""The gRPC metadata of a Generate call: rank, priority and trace context."""

import re
from collections.abc import Iterator, Mapping

from sidecar.openengine.facts import EngineFacts, denies
from sidecar.translate.errors import rejection

# W3C's own limit for tracestate. A value that gRPC cannot carry must not fail the request.
_TRACE_VALUE = re.compile(r"[\x21-\x7e]([\x20-\x7e]{0,510}[\x21-\x7e])?")


def rank_metadata(rank: int | None, choices: int, engine: EngineFacts) -> Iterator[tuple[str, str]]:
    if rank is None:
        return
    available = engine.ranks if engine.targets_ranks else 1
    if rank >= available:
        raise rejection(
            f"dp_rank {rank} cannot be targeted on this engine; "
            f"leave it out, or use a rank below {available}"
        )
    # The KV router names rank 0 of every worker, and the engine refuses a target with n > 1.
    if engine.targets_ranks and choices == 1:
        yield "openengine-target-dp-rank", str(rank)


def priority_metadata(priority: int | None, engine: EngineFacts) -> Iterator[tuple[str, str]]:
    if not priority:
        return
    if denies(engine.model.generation, "supports_priority"):
        raise rejection("the engine does not support priority; leave it out or set it to 0")
    yield "openengine-priority", str(priority)


def trace_metadata(headers: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    for key in ("traceparent", "tracestate"):
        if _TRACE_VALUE.fullmatch(headers.get(key, "")):
            yield key, headers[key]
