"""The sidecar's state machine. It has no I/O and no clock: the monitor tells it what happened.

WAITING --no problem left--> SERVING <--no problem left / a problem--> WITHDRAWN
any state --drain--> DRAINING
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

_NO_ANSWER_YET = "the engine has not answered yet"
_REGISTERING = "registering with Dynamo's discovery"


class State(Enum):
    WAITING = "waiting"
    SERVING = "serving"
    WITHDRAWN = "withdrawn"
    DRAINING = "draining"


class Check(Enum):
    """What must hold for a request to arrive. The first that fails gives the reason."""

    ENGINE = auto()
    REGISTRATION = auto()


@dataclass(frozen=True)
class Timeouts:
    freeze_secs: float
    # 0 turns the check off.
    progress_secs: float
    prefill_tokens_per_sec: float


class EngineHealth:
    """Judges the engine on two things: whether it answers, and whether it makes tokens.

    A token proves both, so a busy engine is never faulted for a slow health reply.
    """

    def __init__(self, timeouts: Timeouts) -> None:
        # How long the engine has been there and of no use. Only a restart is likely to help.
        self.stuck_secs = 0.0
        self._timeouts = timeouts
        self._not_ready_reason: str | None = _NO_ANSWER_YET
        self._reachable = False
        self._made_token = False
        self._unanswered_secs: float | None = None
        self._silent_secs = 0.0
        self._longest_prompt = 0

    def asked(self) -> None:
        self._unanswered_secs = self._unanswered_secs or 0.0

    def answered(self, not_ready_reason: str | None = None) -> None:
        if not self._reachable:
            self._silent_secs = 0.0
        self._reachable = True
        self._not_ready_reason = not_ready_reason
        self._unanswered_secs = None
        self._made_token &= not_ready_reason is None

    def absent(self, reason: str) -> None:
        """Nothing usable is at the address: no engine, or one that needs a new handshake."""
        self._reachable = False
        self._not_ready_reason = reason
        self._unanswered_secs = None
        self._made_token = False
        self.stuck_secs = 0.0

    def progressed(self) -> None:
        self._made_token = True
        self._silent_secs = 0.0
        self._longest_prompt = 0
        self._unanswered_secs = self._unanswered_secs and 0.0

    def elapsed(self, seconds: float, longest_waiting_prompt: int = 0) -> None:
        self._silent_secs += seconds
        if self._unanswered_secs is not None:
            self._unanswered_secs += seconds
        # A prefill that has begun runs to its end, even if its client leaves.
        self._longest_prompt = max(self._longest_prompt, longest_waiting_prompt)
        stuck = self._frozen or self._wedged or (self._reachable and self._not_ready_reason)
        self.stuck_secs = self.stuck_secs + seconds if stuck else 0.0

    @property
    def unhealthy_reason(self) -> str | None:
        if self._frozen:
            return f"the engine has not answered for {self._timeouts.freeze_secs:g} s"
        if self._wedged:
            return f"the engine says ready but has made no token for {self._token_timeout:.3g} s"
        if not self._not_ready_reason and not self._made_token and self._timeouts.progress_secs:
            return "the engine has not made its first token yet"
        return self._not_ready_reason

    @property
    def wants_test_token(self) -> bool:
        progress_secs = self._timeouts.progress_secs
        if not progress_secs or self._not_ready_reason:
            return False
        return not self._made_token or self._silent_secs >= min(progress_secs / 4, 10)

    @property
    def streams_are_lost(self) -> bool:
        """An engine that is shutting down refuses new calls, but may still finish open ones."""
        gone_quiet = self._not_ready_reason and self._silent_secs >= self._timeouts.freeze_secs
        return bool(self._frozen or self._wedged or gone_quiet)

    @property
    def _frozen(self) -> bool:
        return (self._unanswered_secs or 0) >= self._timeouts.freeze_secs

    @property
    def _token_timeout(self) -> float:
        timeouts = self._timeouts
        return timeouts.progress_secs + self._longest_prompt / timeouts.prefill_tokens_per_sec

    @property
    def _wedged(self) -> bool:
        checking = self._timeouts.progress_secs > 0 and not self._not_ready_reason
        return checking and self._silent_secs >= self._token_timeout


class Health:
    """Owns the state and its reason, on the event loop. A relay-only sidecar has no `engine`."""

    def __init__(self, engine: EngineHealth | None, on_change: Callable[["Health"], None]) -> None:
        self.engine = engine
        self.state = State.WAITING
        self.reason = _NO_ANSWER_YET
        self._on_change = on_change
        self._problems = {Check.REGISTRATION: _NO_ANSWER_YET}
        if engine:
            self.report(Check.ENGINE, _NO_ANSWER_YET)

    def passes(self, *checks: Check) -> bool:
        return self._problems.keys().isdisjoint(checks)

    def report(self, check: Check, problem: str | None) -> None:
        if problem:
            self._problems[check] = problem
        else:
            self._problems.pop(check, None)
        if not self.passes(Check.ENGINE):
            # The engine that comes back may be another one.
            self._problems[Check.REGISTRATION] = _REGISTERING
        self._update_state()

    def drain(self, reason: str) -> None:
        self._move(State.DRAINING, reason)

    def _update_state(self) -> None:
        problem = next((self._problems[c] for c in Check if c in self._problems), None)
        if problem is None and self.engine:
            self._move(State.SERVING, "the engine is ready")
        elif problem is None:
            self._move(State.SERVING, "this node's ranks are relayed under the leader's id")
        elif self.engine and self.state is not State.WAITING:
            self._move(State.WITHDRAWN, problem)
        else:
            self._move(State.WAITING, problem)

    def _move(self, state: State, reason: str) -> None:
        if self.state is State.DRAINING:
            return
        # Only a worker logs its wait for the engine by itself.
        changed = state is not self.state or (reason != self.reason and not self.engine)
        self.state = state
        self.reason = reason
        if changed:
            self._on_change(self)
