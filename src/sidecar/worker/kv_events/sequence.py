"""Orders one rank's batches. It has no I/O: it says what to send, and what to ask for again.

The router may know too little, but must never keep a block that the engine has dropped. Any batch
may hold a removal, so one that is missing for good means a clear.
"""

from dataclasses import dataclass
from enum import Enum

from sidecar.common import Recent

# An older repeat is taken for a restart, which is safe.
_REMEMBERED_BATCHES = 16384


class Clear(Enum):
    GAP = "gap"
    LATE_START = "late_start"
    RESTART = "restart"
    UNREACHABLE = "unreachable"
    UNREADABLE = "unreadable"
    DESCRIPTORS = "descriptors"


@dataclass(frozen=True)
class Batch:
    number: int
    payload: bytes


class Sequence:
    def __init__(self) -> None:
        self.expected = 0
        self._engine_id: str | None = None
        # A payload holds its time, so a new engine never repeats an old one's.
        self._fingerprints: Recent[int, int] = Recent(_REMEMBERED_BATCHES)

    def set_engine(self, engine_id: str) -> list[Clear]:
        """Call on each new connection. Numbers alone can hide a restart whose start was lost."""
        before = self._engine_id
        self._engine_id = engine_id
        return [] if before in (None, engine_id) else self.start_over(Clear.RESTART)

    def notice_rewind(self, batch: Batch) -> list[Clear]:
        """Call first for each live batch. Afterwards, `is_ahead` says whether to ask for more."""
        is_repeat = self._fingerprints.get(batch.number) == hash(batch.payload)
        return [] if batch.number >= self.expected or is_repeat else self.start_over(Clear.RESTART)

    def is_ahead(self, batch: Batch) -> bool:
        return batch.number > self.expected

    def accept(self, batch: Batch) -> list[Clear | Batch]:
        """What to send. Whatever is still missing before `batch` is given up."""
        if batch.number < self.expected:
            return []
        loss = Clear.GAP if self.expected else Clear.LATE_START
        steps: list[Clear | Batch] = [loss, batch] if self.is_ahead(batch) else [batch]
        self.expected = batch.number + 1
        self._fingerprints[batch.number] = hash(batch.payload)
        return steps

    def start_over(self, cause: Clear) -> list[Clear]:
        """The replay may then rebuild what the clear removes."""
        self.expected = 0
        self._fingerprints.clear()
        return [cause]
