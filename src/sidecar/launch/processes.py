"""Child processes with prefixed logs, none of which outlives its parent."""

import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

_STOP_SECS = 15
# Dynamo logs this for every request, whatever DYN_LOG says.
_PER_REQUEST_NOISE = "route request completed"


class ProcessDied(Exception):
    pass


def tied_to_parent(command: Sequence[str]) -> list[str]:
    """`command`, made to die with a parent that is killed before it can clean up."""
    # A preexec_fn could do the same, but is unsafe once the parent has threads.
    setpriv = shutil.which("setpriv")
    return [setpriv, "--pdeathsig", "KILL", *command] if setpriv else list(command)


def _relay_log(name: str, process: "subprocess.Popen[str]") -> None:
    for line in process.stdout or ():
        if _PER_REQUEST_NOISE in line:
            continue
        with suppress(OSError):
            print(f"[{name}] {line.rstrip()}", file=sys.stderr, flush=True)


class ProcessGroup:
    """Stops its processes in the reverse order of their start. It takes over the stop signals:
    `check` raises KeyboardInterrupt after one, and a second cuts the stopping short."""

    def __init__(self) -> None:
        self._processes: dict[str, subprocess.Popen[str]] = {}
        self._signals = 0

    def __enter__(self) -> "ProcessGroup":
        # An exception from a handler could land inside Popen and leave its lock held.
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, self._count_signal)
        return self

    def __exit__(self, *_: object) -> None:
        for process in reversed(self._processes.values()):
            process.terminate()
            deadline = time.monotonic() + _STOP_SECS
            while process.poll() is None and self._signals < 2 and time.monotonic() < deadline:
                time.sleep(0.02)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def _count_signal(self, *_: object) -> None:
        self._signals += 1

    def start(self, name: str, command: Sequence[str], variables: Mapping[str, str]) -> None:
        self._processes[name] = process = subprocess.Popen(
            tied_to_parent(command),
            env={**os.environ, **variables},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            # Ctrl-C then reaches only us, and we choose the order.
            start_new_session=True,
        )
        threading.Thread(target=_relay_log, args=(name, process), daemon=True).start()

    def check(self) -> None:
        if self._signals:
            raise KeyboardInterrupt
        for name, process in self._processes.items():
            if (code := process.poll()) is not None:
                raise ProcessDied(f"{name} exited with code {code}; its log is above")
