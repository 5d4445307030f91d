"""Sends our log lines through Dynamo's logging, so that DYN_LOG and JSONL output apply."""

import logging
import os
import re
import select
from dataclasses import dataclass

from dynamo._core import log_message

_LEVEL_NAMES = {logging.DEBUG: "debug", logging.INFO: "info", logging.WARNING: "warn"}
_LINES_PER_WINDOW = 5
_WINDOW_SECS = 10
_BLOCKED_AFTER_SECS = 1


def log_is_blocked(wait_secs: float = 0) -> bool:
    """Whether a write would wait, as it does on a full pipe. Dynamo's threads would hang in it."""
    for descriptor in (1, 2):
        poller = select.poll()
        poller.register(descriptor, select.POLLOUT)
        if not poller.poll(wait_secs * 1000):
            return True
    return False


@dataclass
class _Window:
    start: float
    lines: int = 0


class RepeatLimit:
    """Lets through a few warnings from each place in the code, and counts the rest."""

    def __init__(self) -> None:
        self._windows: dict[tuple[str, int], _Window] = {}

    def admit(self, record: logging.LogRecord) -> str | None:
        """A note to append to the line, or None when the line is to be left out."""
        if record.levelno < logging.WARNING or getattr(record, "always", False):
            return ""
        place = (record.pathname, record.lineno)
        left_out = 0
        window = self._windows.setdefault(place, _Window(record.created))
        if not 0 <= record.created - window.start < _WINDOW_SECS:
            left_out = max(0, window.lines - _LINES_PER_WINDOW)
            window.start = record.created
            window.lines = 0
        window.lines += 1
        if window.lines > _LINES_PER_WINDOW:
            return None
        if window.lines == _LINES_PER_WINDOW:
            return f" (further such lines are left out for up to {_WINDOW_SECS} s)"
        return f" ({left_out} such lines were left out)" if left_out else ""


class _DynamoHandler(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._limit = RepeatLimit()
        self._lost_lines = 0

    def emit(self, record: logging.LogRecord) -> None:
        if (note := self._limit.admit(record)) is None:
            return
        # The event loop must stay free to tell the probes what is wrong.
        if log_is_blocked(0 if self._lost_lines else _BLOCKED_AFTER_SECS):
            self._lost_lines += 1
            return
        if self._lost_lines:
            lost = f"{self._lost_lines} lines were lost while nothing read this log"
            log_message("warn", lost, __name__, record.filename, record.lineno)
            self._lost_lines = 0
        level = _LEVEL_NAMES.get(record.levelno, "error")
        log_message(level, self.format(record) + note, record.name, record.filename, record.lineno)


def configure_logging() -> None:
    logging.basicConfig(handlers=[_DynamoHandler()], format="%(message)s", force=True)
    # Dynamo does the filtering. This only saves formatting lines that it would drop.
    verbose = re.search("debug|trace", os.environ.get("DYN_LOG", ""), re.IGNORECASE)
    logging.getLogger("sidecar").setLevel(logging.DEBUG if verbose else logging.INFO)
