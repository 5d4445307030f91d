"""The sidecar's state machine. It has no I/O and no clock: the monitors tell it what happened.

WAITING --no problem left--> SERVING <--no problem left / a problem--> WITHDRAWN
any state --a cordon or an ejection--> CORDONED or EJECTED, until that is over
any state --drain--> DRAINING
"""

import math
from collections.abc import Callable
from enum import Enum, auto

NO_ANSWER_YET = "the engine has not answered yet"
_CHECK_ENGINE = "check the engine's log"
# One bad reply proves nothing, and the monitor asks again at once.
_UNAVAILABLE_REPLIES = 3
_TEST_AFTER_SECS = 1
_REGISTERING = "registering with Dynamo's discovery"


class EngineHealth:
    """Judges the engine on two things: whether it answers, and whether it makes tokens.

    A token proves both, so a busy engine is never faulted for a slow health reply.
    """

    def __init__(self, freeze_secs: float, progress_secs: float, prefill_rate: float) -> None:
        """A `progress_secs` of 0 turns that check off. The rate is in tokens a second."""
        # How long the engine has been there and of no use. Only a restart is likely to help.
        # One that is not running at all is not stuck.
        self.stuck_secs = 0.0
        self._freeze_secs = freeze_secs
        self._progress_secs = progress_secs
        self._prefill_rate = prefill_rate
        self._not_ready_reason: str | None = NO_ANSWER_YET
        self._reachable = False
        self._made_token = False
        self._test_token_error = ""
        self._unanswered_secs: float | None = None
        self._silent_secs = 0.0
        self._longest_prompt = 0
        self._unavailable_replies = 0
        self._disconnected = False

    def asked(self) -> None:
        self._unanswered_secs = self._unanswered_secs or 0.0

    def replied(self) -> None:
        """To one call of several, each of which has the whole timeout."""
        self._unanswered_secs = 0.0

    def answered(self, not_ready_reason: str | None = None) -> None:
        if not self._reachable:
            self._silent_secs = 0.0
        self._reachable = True
        self._not_ready_reason = not_ready_reason
        self._unanswered_secs = None
        self._made_token &= not_ready_reason is None
        self._unavailable_replies = 0

    def unavailable(self, reason: str, *, connected: bool) -> None:
        """A call ended with UNAVAILABLE, from a peer or for want of a connection."""
        self._unavailable_replies += 1
        self._disconnected = not connected
        if self._unavailable_replies >= _UNAVAILABLE_REPLIES or not self._reachable:
            self.absent(reason)

    def call_failed(self, reason: str) -> None:
        """A call was shed, or failed in some other way. That counts as no answer yet."""
        if not self._reachable:
            self.absent(reason)

    def absent(self, reason: str) -> None:
        """Nothing usable is at the address: no engine, or one that needs a new handshake."""
        self._reachable = False
        self._not_ready_reason = reason
        self._unanswered_secs = None
        self._made_token = False
        self._test_token_error = ""
        self.stuck_secs = 0.0

    def test_token_failed(self, error: str) -> None:
        self._test_token_error = f" (the last test token failed: {error})"

    def progressed(self) -> None:
        self._made_token = True
        self._test_token_error = ""
        self._silent_secs = 0.0
        self._longest_prompt = 0
        self._unanswered_secs = self._unanswered_secs and 0.0
        # An engine that is stopping makes tokens too, but takes no new connection.
        if not self._disconnected:
            self._unavailable_replies = 0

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
            return (
                f"the engine has not answered for {self._freeze_secs:g} s; "
                f"{_CHECK_ENGINE} and restart it, or raise --engine-freeze-timeout-secs"
            )
        if self._wedged:
            return (
                f"the engine says ready but has made no token for {self._token_timeout:.3g} s"
                f"{self._test_token_error}; "
                f"{_CHECK_ENGINE} and restart it, or raise --engine-progress-timeout-secs"
            )
        if not self._not_ready_reason and not self._made_token and self._progress_secs:
            return f"the engine has not made its first token yet{self._test_token_error}"
        return self._not_ready_reason

    @property
    def wants_test_token(self) -> bool:
        if not self._progress_secs or self._not_ready_reason:
            return False
        return not self._made_token or self._silent_secs >= min(self._progress_secs / 4, 10)

    @property
    def streams_are_lost(self) -> bool:
        """An engine that is shutting down refuses new calls, but may still finish open ones."""
        gone_quiet = self._not_ready_reason and self._silent_secs >= self._freeze_secs
        return bool(self._frozen or self._wedged or gone_quiet)

    @property
    def _frozen(self) -> bool:
        return (self._unanswered_secs or 0) >= self._freeze_secs

    @property
    def _token_timeout(self) -> float:
        return self._progress_secs + self._longest_prompt / self._prefill_rate

    @property
    def _wedged(self) -> bool:
        checking = self._progress_secs > 0 and not self._not_ready_reason
        return checking and self._silent_secs >= self._token_timeout


class Silence:
    """How long the engine has owed a token, and how much of that its work explains."""

    def __init__(self, stall_secs: float) -> None:
        self.secs = 0.0
        self.progressed_at = -math.inf
        self._stall_secs = stall_secs
        self._work_secs = 0.0

    def progressed(self, now: float) -> None:
        self.progressed_at = now
        self.secs = self._work_secs = 0.0

    def elapsed(self, seconds: float, work_secs: float | None) -> None:
        """`work_secs` is None while no token is owed."""
        # Work that comes later only queues behind the step that is under way.
        if work_secs is not None and self.secs <= 1.5 * _TEST_AFTER_SECS:
            self._work_secs = max(self._work_secs, work_secs)
        self.secs = 0.0 if work_secs is None else self.secs + seconds

    @property
    def wants_test_token(self) -> bool:
        """Tokens may be late for a cause that holds up no other request, such as a transfer."""
        return self._stall_secs > 0 and self.secs >= _TEST_AFTER_SECS

    @property
    def is_stall(self) -> bool:
        return self.wants_test_token and self.secs >= self._stall_secs + self._work_secs


class State(Enum):
    WAITING = "waiting"
    SERVING = "serving"
    WITHDRAWN = "withdrawn"
    EJECTED = "ejected"
    CORDONED = "cordoned"
    DRAINING = "draining"


class Check(Enum):
    """What must hold for a request to arrive. The first that fails gives the reason.

    For a new reason to be unready, add one above REGISTRATION, and have a monitor call
    `Health.report` with it. That fails /ready. To leave discovery too, list it in
    NEEDED_TO_REGISTER.
    """

    # An operator who has cordoned a worker may well stop its engine next.
    CORDON = auto()
    RUNTIME = auto()
    # Before the rest, since each of them fails too without descriptors.
    DESCRIPTORS = auto()
    DISCOVERY = auto()
    REQUEST_PLANE = auto()
    START_UP = auto()
    ENGINE = auto()
    EJECTION = auto()
    # Of a prefill worker: that its last decode worker is not draining.
    DECODE = auto()
    REGISTRATION = auto()
    LISTING = auto()


# These checks take a worker out of routing while it can still finish its requests.
TAKEN_OUT = {
    Check.CORDON: State.CORDONED,
    Check.EJECTION: State.EJECTED,
    Check.DECODE: State.WITHDRAWN,
}
# Without these, a worker takes its instance out of discovery, and must register again afterwards.
NEEDED_TO_REGISTER = (Check.ENGINE, Check.REQUEST_PLANE, Check.DESCRIPTORS, *TAKEN_OUT)


class Health:
    """Owns the state and its reason, on the event loop. A relay-only sidecar has no `engine`."""

    def __init__(
        self, engine: EngineHealth | None, on_change: Callable[["Health", bool], None]
    ) -> None:
        """`on_change` is also told whether the state has changed, or only the reason."""
        self.engine = engine
        self.state = State.WAITING
        self.reason = NO_ANSWER_YET
        # While the last decode worker drains, requests that are in prefill have yet to reach it.
        self.stays_in_routing = False
        self._on_change = on_change
        self._has_served = False
        self._problems = {Check.REGISTRATION: NO_ANSWER_YET}
        if engine:
            self.report(Check.ENGINE, NO_ANSWER_YET)

    @property
    def is_ready(self) -> bool:
        return self.state is State.SERVING or self.stays_in_routing

    def passes(self, *checks: Check) -> bool:
        return self._problems.keys().isdisjoint(checks)

    def report(self, check: Check, problem: str | None) -> None:
        if problem:
            self._problems[check] = problem
        else:
            self._problems.pop(check, None)
        if not self.passes(*NEEDED_TO_REGISTER):
            self._problems[Check.REGISTRATION] = _REGISTERING
        self._update_state()

    def drain(self, reason: str) -> None:
        self._move(State.DRAINING, reason)

    def _update_state(self) -> None:
        failing = [check for check in Check if check in self._problems]
        if not failing:
            self._has_served = self.engine is not None
            relaying = "this node's ranks are relayed under the leader's id"
            self._move(State.SERVING, "the engine is ready" if self.engine else relaying)
            return
        first = failing[0]
        reason = self._problems[first]
        if first is Check.CORDON and (other := self._problems[failing[1]]) != _REGISTERING:
            reason = f"{reason}. Besides, {other}"
        state = TAKEN_OUT.get(first, State.WITHDRAWN if self._has_served else State.WAITING)
        if reason == _REGISTERING and self.state in TAKEN_OUT.values():
            state = self.state
        # The steps of an ordinary start are no news.
        starting = not self._has_served and first in (Check.START_UP, Check.ENGINE)
        self._move(state, reason, routine=starting or reason == _REGISTERING)

    def _move(self, state: State, reason: str, *, routine: bool = False) -> None:
        if self.state is State.DRAINING or (state, reason) == (self.state, self.reason):
            return
        is_new_state = state is not self.state
        self.state = state
        self.reason = reason
        if is_new_state or not routine:
            self._on_change(self, is_new_state)
