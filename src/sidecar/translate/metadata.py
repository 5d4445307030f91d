"""The gRPC metadata of a Generate call: rank, priority and trace context."""

import re
from collections.abc import Iterator, Mapping

from sidecar.openengine.info import EngineInfo, denies
from sidecar.translate.errors import rejection

RANK_KEY = "openengine-target-dp-rank"
# W3C's own limit for tracestate. A value that gRPC cannot carry must not fail the request.
_TRACE_VALUE = re.compile(r"[\x21-\x7e]([\x20-\x7e]{0,510}[\x21-\x7e])?")


def rank_metadata(
    rank: int | None, ranks: int, choices: int, engine: EngineInfo
) -> Iterator[tuple[str, str]]:
    if rank is None:
        return
    if rank >= ranks:
        raise rejection(
            f"this engine has no dp_rank {rank}; leave it out, or use one below {ranks}"
        )
    # The KV router always names a rank, also where the engine must choose: it may have no
    # targeting, and it refuses a target with n > 1.
    if engine.targets_ranks and choices == 1:
        yield RANK_KEY, str(rank)


def priority_metadata(priority: int | None, engine: EngineInfo) -> Iterator[tuple[str, str]]:
    if not priority:
        return
    if denies(engine.model.generation, "supports_priority"):
        raise rejection("the engine does not support priority; leave it out or set it to 0")
    yield "openengine-priority", str(priority)


def trace_metadata(headers: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    for key in ("traceparent", "tracestate"):
        if _TRACE_VALUE.fullmatch(headers.get(key, "")):
            yield key, headers[key]
