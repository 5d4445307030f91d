"""Joins chunks that are ready at the same moment. Dynamo's cost is by the chunk, not the token."""

from sidecar.translate.markers import PER_TOKEN_KEYS
from sidecar.translate.stream import Chunk

# Backlogs are counted in chunks, so this bounds what waits for a slow client. A candidate
# counts as a token.
MAX_MERGED_TOKENS = 32


def _size(chunk: Chunk) -> int:
    return len(chunk["token_ids"]) + sum(map(len, chunk.get("top_logprobs", ())))


def merged(chunks: list[Chunk]) -> list[Chunk]:
    """Each choice keeps its order, and its finish stays a chunk of its own. Changes `chunks`."""
    result: list[Chunk] = []
    growing: dict[int, Chunk] = {}
    for chunk in chunks:
        earlier = growing.get(chunk["index"])
        if "finish_reason" in chunk:
            result.append(chunk)
        elif earlier and _size(earlier) + _size(chunk) <= MAX_MERGED_TOKENS:
            for key in PER_TOKEN_KEYS:
                if key in chunk:
                    earlier[key] += chunk[key]
        else:
            growing[chunk["index"]] = chunk
            result.append(chunk)
    return result
