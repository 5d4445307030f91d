"""The worker's state machine. It has no I/O and no clock: the watch tells it what happened.

    WAITING --joined--> SERVING <--joined / a problem--> WITHDRAWN
    any state --drain--> DRAINING

The engine is judged on two things: whether it answers, and whether it makes tokens. A token
proves both, so a busy engine is never faulted for a slow health reply.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum


class State(Enum):
    WAITING = "waiting"
    SERVING = "serving"
    WITHDRAWN = "withdrawn"
    DRAINING = "draining"


@dataclass(frozen=True)
class Patience:
    freeze_secs: float
    # 0 turns the check off.
    progress_secs: float
    prefill_tokens_per_sec: float


class Lifecycle:
    def __init__(self, patience: Patience, on_change: Callable[[State, str], None]) -> None:
        self.state = State.WAITING
        self.reason = "the engine has not answered yet"
        # How long the engine has been there and of no use. Only a restart is likely to help.
        self.stuck_secs = 0.0
        self._patience, self._on_change = patience, on_change
        self._complaint: str | None = self.reason
        self._reachable = False
        self._proven = False
        self._unanswered_secs: float | None = None
        self._silent_secs = 0.0
        self._longest_prompt = 0

    def asked(self) -> None:
        self._unanswered_secs = self._unanswered_secs or 0.0

    def answered(self, complaint: str | None = None) -> None:
        if not self._reachable:
            self._silent_secs = 0.0
        self._reachable, self._complaint, self._unanswered_secs = True, complaint, None
        self._proven &= complaint is None
        self._judge()

    def absent(self, reason: str) -> None:
        """Nothing usable is at the address: no engine, or one that has to be met anew."""
        self._reachable, self._complaint, self._unanswered_secs = False, reason, None
        self._proven, self.stuck_secs = False, 0.0
        self._judge()

    def progressed(self) -> None:
        self._proven, self._silent_secs, self._longest_prompt = True, 0.0, 0
        self._unanswered_secs = self._unanswered_secs and 0.0
        self._judge()

    def elapsed(self, seconds: float, longest_waiting_prompt: int = 0) -> None:
        self._silent_secs += seconds
        if self._unanswered_secs is not None:
            self._unanswered_secs += seconds
        # A prefill that has begun runs to its end, even if its client leaves.
        self._longest_prompt = max(self._longest_prompt, longest_waiting_prompt)
        stuck = self._frozen or self._wedged or (self._reachable and self._complaint)
        self.stuck_secs = self.stuck_secs + seconds if stuck else 0.0
        self._judge()

    def joined(self) -> None:
        if self.can_join:
            self._move(State.SERVING, "the engine is ready")

    def drain(self, reason: str) -> None:
        if self.state is not State.DRAINING:
            self._move(State.DRAINING, reason)

    @property
    def problem(self) -> str | None:
        if self._frozen:
            return f"the engine has not answered for {self._patience.freeze_secs:g} s"
        if self._wedged:
            return f"the engine says ready but has made no token for {self._allowance:.3g} s"
        if not self._complaint and not self._proven and self._patience.progress_secs:
            return "the engine has not made its first token yet"
        return self._complaint

    @property
    def can_join(self) -> bool:
        return self.state in (State.WAITING, State.WITHDRAWN) and self.problem is None

    @property
    def wants_test_token(self) -> bool:
        if not self._patience.progress_secs or self._complaint:
            return False
        return not self._proven or self._silent_secs >= min(self._patience.progress_secs / 4, 10)

    @property
    def streams_are_lost(self) -> bool:
        """An engine that is shutting down refuses new calls, but may still finish open ones."""
        gone_quiet = self._complaint and self._silent_secs >= self._patience.freeze_secs
        return bool(self._frozen or self._wedged or gone_quiet)

    @property
    def _frozen(self) -> bool:
        return (self._unanswered_secs or 0) >= self._patience.freeze_secs

    @property
    def _allowance(self) -> float:
        patience = self._patience
        return patience.progress_secs + self._longest_prompt / patience.prefill_tokens_per_sec

    @property
    def _wedged(self) -> bool:
        checking = self._patience.progress_secs > 0 and not self._complaint
        return checking and self._silent_secs >= self._allowance

    def _judge(self) -> None:
        if (problem := self.problem) is None or self.state is State.DRAINING:
            return
        if self.state is State.SERVING:
            self._move(State.WITHDRAWN, problem)
        self.reason = problem

    def _move(self, state: State, reason: str) -> None:
        self.state, self.reason = state, reason
        self._on_change(state, reason)
