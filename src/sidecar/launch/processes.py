"""Child processes with prefixed logs, none of which outlives its parent."""

import os
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress

_STOP_SECS = 15


class ProcessDied(Exception):
    pass


def tied_to_parent(command: Sequence[str]) -> list[str]:
    """`command`, made to die with a parent that is killed before it can clean up."""
    # A preexec_fn could do the same, but is unsafe once the parent has threads.
    setpriv = shutil.which("setpriv")
    return [setpriv, "--pdeathsig", "KILL", *command] if setpriv else list(command)


def _relay_log(name: str, process: "subprocess.Popen[str]") -> None:
    for line in process.stdout or ():
        with suppress(OSError):
            print(f"[{name}] {line.rstrip()}", file=sys.stderr, flush=True)


class ProcessGroup:
    """Stops its processes in the reverse order of their start."""

    def __init__(self) -> None:
        self._processes: dict[str, subprocess.Popen[str]] = {}

    def __enter__(self) -> "ProcessGroup":
        return self

    def __exit__(self, *_: object) -> None:
        try:
            for process in reversed(self._processes.values()):
                process.terminate()
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_STOP_SECS)
        finally:
            for process in self._processes.values():
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()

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
        for name, process in self._processes.items():
            if (code := process.poll()) is not None:
                raise ProcessDied(f"{name} exited with code {code}; its log is above")
