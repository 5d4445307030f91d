"""What telemetry may know of one engine call. Keeping it costs a token a few assignments."""

import time
from dataclasses import dataclass, field
from itertools import count

_serials = count()


@dataclass(eq=False, slots=True)
class Progress:
    prompt_tokens: int
    choices: int = 1
    # None when the engine chose it, and did not say.
    targeted_rank: int | None = None
    # A decode leg, whose prompt was computed elsewhere.
    is_decode: bool = False
    # The lambda finds a test's virtual clock too.
    started_at: float = field(default_factory=lambda: time.monotonic())
    first_token_at: float = 0.0
    last_token_at: float = 0.0
    # When the client had all that the engine would give it.
    ended_at: float = 0.0
    tokens: int = 0
    # Of those, the ones that came behind another in the same message.
    further_tokens: int = 0
    # Known only at the end.
    cached_tokens: int = 0
    # What became of its handoff, if it has one.
    handoff: str | None = None
    serial: int = field(default_factory=_serials.__next__)

    def rank(self, ranks: int) -> int:
        """The engine balances what is not targeted, so an even spread is the best guess."""
        return (self.serial if self.targeted_rank is None else self.targeted_rank) % ranks
