"""The sidecar's state machine. It has no I/O and no clock: the monitors tell it what happened.

WAITING --no problem left--> SERVING <--no problem left / a problem--> WITHDRAWN
any state --a cordon or an ejection--> CORDONED or EJECTED, until that is over
any state --drain--> DRAINING
"""

from collections.abc import Callable
from enum import Enum, auto

from sidecar.worker.health.engine_health import NO_ANSWER_YET, EngineHealth

_REGISTERING = "registering with Dynamo's discovery"


class State(Enum):
    WAITING = "waiting"
    SERVING = "serving"
    WITHDRAWN = "withdrawn"
    EJECTED = "ejected"
    CORDONED = "cordoned"
    DRAINING = "draining"


class Check(Enum):
    """What must hold for a request to arrive. The first that fails gives the reason.

    For a new reason to be unready, add one here, and have a monitor call `Health.report` with it.
    That fails /ready. To leave discovery as well, list it in NEEDED_TO_REGISTER.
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
    REGISTRATION = auto()
    LISTING = auto()


# These take a worker out of routing while it can still finish its requests.
TAKEN_OUT = {Check.CORDON: State.CORDONED, Check.EJECTION: State.EJECTED}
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
        self._on_change = on_change
        self._has_served = False
        self._problems = {Check.REGISTRATION: NO_ANSWER_YET}
        if engine:
            self.report(Check.ENGINE, NO_ANSWER_YET)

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
