"""What every package may use. It imports none of them."""

from enum import Enum


class SidecarError(Exception):
    """An outcome that we foresaw. Any other exception is a bug."""


class Role(str, Enum):
    """The part of a request that a worker runs."""

    AGGREGATED = "agg"
    PREFILL = "prefill"
    DECODE = "decode"

    def __str__(self) -> str:
        return self.value


def printable(text: object, limit: int = 500) -> str:
    """`text` on one line, with control characters escaped and at most `limit` characters kept."""
    whole = str(text)
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in whole[:limit])
    return shown if len(whole) <= limit and len(shown) <= limit else f"{shown[:limit]}..."


def worker_name(worker_id: int) -> str:
    """In hexadecimal, as in Dynamo's metric label `worker_id`."""
    return f"{worker_id:x}"
