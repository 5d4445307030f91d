"""What every package may use: the root of our errors, the roles, and shared times."""

from collections import OrderedDict
from enum import Enum
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")

# Any other time has its reason where it is defined.
# The deadline for one small exchange with a neighbour: the engine, etcd, NATS or another sidecar.
# The wait ends on the reply, which a loaded but healthy neighbour gives within a second or two.
REPLY_SECS = 10
# Between two looks at something that cannot tell us when it changes, or two tries at it.
POLL_SECS = 0.5
# The same, where a start or a stop is waiting.
FAST_POLL_SECS = 0.02
# Between two log lines about one long wait.
REMINDER_SECS = 30


class SidecarError(Exception):
    """An outcome that we foresaw. Any other exception is a bug."""

    def __init__(self, cause: object = "", remedy: str = "") -> None:
        self.cause = str(cause)
        self.remedy = remedy
        super().__init__(self.cause, remedy)

    def __str__(self) -> str:
        return f"{self.cause}; {self.remedy}" if self.remedy else self.cause


class ConfigError(SidecarError):
    """All that is wrong with the flags, the variables or the host, each with its remedy."""

    def __init__(self, *problems: str) -> None:
        super().__init__("\n".join(problems))
        self.problems = problems


class Recent(OrderedDict[K, V]):
    """Forgets all but the keys that were set last."""

    def __init__(self, size: int) -> None:
        self._size = size

    def __setitem__(self, key: K, value: V) -> None:
        super().__setitem__(key, value)
        self.move_to_end(key)
        if len(self) > self._size:
            self.popitem(last=False)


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
