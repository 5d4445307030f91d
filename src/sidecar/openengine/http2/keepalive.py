"""When to ping a silent connection, and when to give up on it. It has no I/O and no clock."""

from enum import Enum, auto

from sidecar.openengine.call import PING_INTERVAL_SECS

TICK_SECS = 1
_BUSY_SILENCE_SECS = 2
# Short, since it only sends new calls over another connection.
_RETIRE_AFTER_SECS = 2


class Action(Enum):
    PING = auto()
    # Start no more calls here, since another connection may do better. Open ones go on.
    RETIRE = auto()
    CLOSE = auto()


class Keepalive:
    """Counts ticks and not time, so that a pause of our own is not held against the peer."""

    def __init__(self, ping_timeout_secs: float) -> None:
        self.received = False
        self._ping_timeout_secs = ping_timeout_secs
        self._silent_secs = 0
        self._secs_since_ping = PING_INTERVAL_SECS
        self._awaiting_reply = False

    def tick(self, *, has_calls: bool) -> Action | None:
        self._silent_secs += TICK_SECS
        self._secs_since_ping += TICK_SECS
        if self.received:
            self.received = False
            self._awaiting_reply = False
            self._silent_secs = 0
        if self._awaiting_reply:
            if self._secs_since_ping >= self._ping_timeout_secs:
                return Action.CLOSE
            return Action.RETIRE if self._secs_since_ping == _RETIRE_AFTER_SECS else None
        too_silent = self._silent_secs >= (_BUSY_SILENCE_SECS if has_calls else PING_INTERVAL_SECS)
        return Action.PING if too_silent and self._secs_since_ping >= PING_INTERVAL_SECS else None

    def pinged(self) -> None:
        self._awaiting_reply = True
        self._secs_since_ping = 0
