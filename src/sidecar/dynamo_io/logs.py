"""Sends our log lines through Dynamo's logging, so that DYN_LOG and JSONL output apply."""

import fcntl
import json
import logging
import os
import re
import select
import stat
import traceback
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any

from dynamo._core import log_message

from sidecar.common import printable

_LEVEL_NAMES = {logging.DEBUG: "debug", logging.INFO: "info", logging.WARNING: "warn"}
_DYNAMO_LEVELS = ("trace", "debug", "info", "warn", "error", "off")
_LINES_PER_WINDOW = 5
_WINDOW_SECS = 10
_MAX_CAUSES = 4
# Room for a burst of lines while the reader is busy. Linux grants this much to any user.
_PIPE_BYTES = 1 << 20


def request_ids(request_id: str, trace_headers: Mapping[str, str]) -> dict[str, str]:
    """Under the names that Dynamo's own JSON lines have. It passes the last two on only when its
    tracing is on."""
    ids = {
        "request_id": trace_headers.get("request-id", request_id),
        "x_request_id": trace_headers.get("x-request-id", ""),
        "trace_id": trace_headers.get("traceparent", "").partition("-")[2][:32],
    }
    return {name: printable(value, 256) for name, value in ids.items() if value}


def passes_filter(directives: str, target: str, level: str) -> bool:
    """Reads DYN_LOG as Dynamo does: the longest prefix of the target gives the lowest level."""
    lowest = {"": "info"}
    for directive in directives.lower().split(","):
        prefix, _, name = directive.strip().rpartition("=")
        if name in _DYNAMO_LEVELS and target.startswith(prefix):
            lowest[prefix] = name
    return _DYNAMO_LEVELS.index(level) >= _DYNAMO_LEVELS.index(lowest[max(lowest, key=len)])


def _write_json(
    record: logging.LogRecord, level: str, message: str, fields: Mapping[str, str]
) -> None:
    """Workaround, to 1.7: Dynamo's log call takes no fields, so this writes a line in its form."""
    time = datetime.fromtimestamp(record.created, timezone.utc)
    line = {
        "time": time.strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
        "level": level.upper(),
        "target": "log",
        "message": message,
        "log.file": record.filename,
        "log.line": record.lineno,
        "log.target": record.name,
        **fields,
    }
    with suppress(OSError):
        os.write(2, json.dumps(line, separators=(",", ":")).encode() + b"\n")


def _log_is_full() -> bool:
    poller = select.poll()
    poller.register(2, select.POLLOUT)
    return not poller.poll(0)


def _never_wait_for_reader(descriptor: int) -> None:
    """Dynamo's threads log as they serve, so a write to a full pipe must fail rather than wait."""
    mode = os.fstat(descriptor).st_mode
    if stat.S_ISFIFO(mode):
        # Opened anew, since the other writers of a pipe would share the flag. Another user's pipe,
        # as a container's can be, allows neither that nor more room.
        with suppress(OSError):
            writer = os.open(f"/proc/self/fd/{descriptor}", os.O_WRONLY | os.O_NONBLOCK)
            os.dup2(writer, descriptor)
            os.close(writer)
        with suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
    if stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode):
        os.set_blocking(descriptor, False)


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


class SafeFormatter(logging.Formatter):
    """Escapes and bounds each exception's text, which may come from outside."""

    def formatException(self, exc_info: Any) -> str:
        parts: list[str] = []
        error = exc_info[1]
        while error and len(parts) < _MAX_CAUSES:
            frames = "".join(traceback.format_tb(error.__traceback__))
            ending = f"{type(error).__name__}: {printable(error)}"
            parts.append(f"Traceback (most recent call last):\n{frames}{ending}")
            error = error.__cause__ or (not error.__suppress_context__ and error.__context__)
        return "\nThat led to:\n".join(reversed(parts))


class _DynamoHandler(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._limit = RepeatLimit()
        self._lost_lines = 0
        switch = os.environ.get("DYN_LOGGING_JSONL", "").lower() in ("1", "true", "on", "yes")
        form = os.environ.get("DYN_LOGGING_CONSOLE_FORMAT", "").lower()
        self._is_json = form == "jsonl" if form else switch

    def emit(self, record: logging.LogRecord) -> None:
        if (note := self._limit.admit(record)) is None:
            return
        if _log_is_full():
            self._lost_lines += 1
            return
        if self._lost_lines:
            lost = f"{self._lost_lines} lines were lost while nothing read this log"
            log_message("warn", lost, __name__, record.filename, record.lineno)
            self._lost_lines = 0
        level = _LEVEL_NAMES.get(record.levelno, "error")
        message = self.format(record) + note
        if not (self._is_json and (fields := getattr(record, "fields", None))):
            log_message(level, message, record.name, record.filename, record.lineno)
        elif passes_filter(os.environ.get("DYN_LOG", ""), record.name, level):
            _write_json(record, level, message, fields)


def configure_logging() -> None:
    for descriptor in (1, 2):
        _never_wait_for_reader(descriptor)
    handler = _DynamoHandler()
    handler.setFormatter(SafeFormatter())
    logging.basicConfig(handlers=[handler], force=True)
    # Dynamo does the filtering. This only saves formatting lines that it would drop.
    verbose = re.search("debug|trace", os.environ.get("DYN_LOG", ""), re.IGNORECASE)
    logging.getLogger("sidecar").setLevel(logging.DEBUG if verbose else logging.INFO)
