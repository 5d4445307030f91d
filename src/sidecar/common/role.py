"""The part of a request that this worker runs."""

from enum import Enum


class Role(str, Enum):
    AGGREGATED = "agg"
    PREFILL = "prefill"
    DECODE = "decode"

    def __str__(self) -> str:
        return self.value
