"""Child processes with prefixed logs, none of which outlives its parent."""

import os
import re
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sidecar.common import FAST_POLL_SECS, SidecarError
from sidecar.tools.up.commands import Command, Stage
from sidecar.tools.up.reaper import kill_sessions

# For a process to end by itself, before SIGKILL.
_STOP_SECS = 15
_MAX_LINE = 65536
# Marks the URL of our first request, whose first tries may fail. We report its outcome ourselves.
FIRST_REQUEST_MARK = "first-request-of-up"
_NOISE = re.compile(
    "|".join(
        (
            FIRST_REQUEST_MARK,
            # Dynamo logs this for every request, whatever DYN_LOG says,
            "route request completed",
            # these at every stop,
            "Model discovery stream ended|The Sender is dropped",
            # and these errors when a sidecar closes its watch on its peers' cards.
            "(Failed to send file watch event|watch receiver closed).*channel closed",
        )
    )
)
_NO_KV_EVENTS = (
    ". This build of TensorRT-LLM cannot publish KV events; use 1.4.0rc1 or later, or leave out "
    "--kv-routing and kv_events_config"
)
_QUIET_DEFAULTS = {
    # The frontend logs only a warning when it cannot load a model.
    "DYN_LOG": "error,sidecar=info,dynamo_llm::discovery::controller=warn",
    "PYTHONUNBUFFERED": "1",
}
_COLOURS_AND_CONTROLS = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x08\x0a-\x1f\x7f-\x9f]")


class ProcessDied(SidecarError):
    def __init__(self, command: Command, ending: str) -> None:
        super().__init__(f"{command.name} {ending}")
        self.command = command


@dataclass(frozen=True)
class _Child:
    command: Command
    process: "subprocess.Popen[str]"
    log_relay: threading.Thread


def say(line: str, speaker: str = "up") -> None:
    with suppress(OSError):  # the terminal has gone, and the stopping must still go on
        sys.stderr.write(f"[{speaker}] {line}\n")
        sys.stderr.flush()


class ProcessGroup:
    """Stops its processes stage by stage. It takes over the stop signals: `check` raises
    KeyboardInterrupt after one, and a second cuts the stopping short."""

    def __init__(self, folder: Path, drain_secs: float) -> None:
        self._folder = folder
        self._drain_secs = drain_secs
        self._children: dict[str, _Child] = {}
        self._signals = 0
        self._remedy = ""

    def __enter__(self) -> "ProcessGroup":
        # An exception from a handler could land inside Popen and leave its lock held.
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, self._count_signal)
        reaper = [sys.executable, "-m", "sidecar.tools.up.reaper", str(self._folder)]
        self._reaper = subprocess.Popen(reaper, stdin=subprocess.PIPE, start_new_session=True)
        return self

    def __exit__(self, *_: object) -> None:
        for stage in Stage:
            self._stop(stage)
        self._reaper.kill()
        self._reaper.communicate()
        for child in self._children.values():
            child.log_relay.join(0.2)

    def start(self, command: Command) -> None:
        process = subprocess.Popen(
            command.arguments,
            env={**_QUIET_DEFAULTS, **os.environ, **command.variables},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            # Ctrl-C then reaches only us, and we choose the order.
            start_new_session=True,
        )
        self._tell_reaper(process.pid)
        relay = threading.Thread(target=self._relay_log, args=(command.name, process), daemon=True)
        relay.start()
        self._children[command.name] = _Child(command, process, relay)

    def remove(self, command: Command) -> None:
        """After its death. Ranks that it has left behind would hold on to their GPUs."""
        pid = self._children.pop(command.name).process.pid
        kill_sessions([pid])
        self._tell_reaper(-pid)

    def check(self) -> None:
        if self._signals:
            raise KeyboardInterrupt
        for child in self._children.values():
            if (code := child.process.poll()) is not None:
                ending = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
                child.log_relay.join(1)
                raise ProcessDied(child.command, f"{ending}; its log is above{self._remedy}")

    def _tell_reaper(self, pid: int) -> None:
        if self._reaper.stdin:
            os.write(self._reaper.stdin.fileno(), b"%d\n" % pid)

    def _relay_log(self, name: str, process: "subprocess.Popen[str]") -> None:
        while process.stdout and (line := process.stdout.readline(_MAX_LINE)):
            if "Streaming KV events" in line and "not supported" in line:
                self._remedy = _NO_KV_EVENTS
            if not _NOISE.search(line := _COLOURS_AND_CONTROLS.sub("", line)):
                say(line, name)

    def _count_signal(self, *_: object) -> None:
        self._signals += 1

    def _stop(self, stage: Stage) -> None:
        members = {
            name: c.process for name, c in self._children.items() if c.command.stage is stage
        }
        if alive := [name for name, process in members.items() if process.poll() is None]:
            say(f"stopping {', '.join(alive)}")
        for name in alive:
            members[name].terminate()
        deadline = time.monotonic() + _STOP_SECS + self._drain_secs * (stage <= Stage.SIDECAR)
        for process in members.values():
            while process.poll() is None and self._signals < 2 and time.monotonic() < deadline:
                time.sleep(FAST_POLL_SECS)
        kill_sessions([process.pid for process in members.values()])
        for process in members.values():
            with suppress(subprocess.TimeoutExpired):
                process.wait(1)
