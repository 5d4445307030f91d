"""Runs a plan: starts it, and watches it to the end."""

import os
import subprocess
import threading
import time

from sidecar.common import POLL_SECS
from sidecar.tools.up.commands import Command, StackPlan, Stage
from sidecar.tools.up.processes import ProcessDied, ProcessGroup, say
from sidecar.tools.up.progress import announce, wait_until_listed

_FIRST_PAUSE_SECS = 1
_LONGEST_PAUSE_SECS = 60
# An engine that has run this long starts over with the first pause.
_STABLE_SECS = 600


class EngineRestarts:
    """Checks the group, and starts a dead engine again after a pause that doubles."""

    def __init__(self, group: ProcessGroup) -> None:
        self._group = group
        self._due: dict[str, tuple[Command, float]] = {}
        # By name: when it was last started again, and after what pause.
        self._last: dict[str, tuple[float, int]] = {}

    def check(self) -> None:
        now = time.monotonic()
        try:
            self._group.check()
        except ProcessDied as death:
            command = death.command
            if command.stage is not Stage.ENGINE:
                raise
            self._group.remove(command)
            started_at, pause = self._last.get(command.name, (now, 0))
            doubled = min(2 * pause, _LONGEST_PAUSE_SECS) if now - started_at < _STABLE_SECS else 0
            pause = doubled or _FIRST_PAUSE_SECS
            say(f"{death}. It starts again in {pause} s")
            self._due[command.name] = command, now + pause
            self._last[command.name] = now + pause, pause
        for name, (command, due) in list(self._due.items()):
            if now >= due:
                del self._due[name]
                self._group.start(command)


def supervise(plan: StackPlan) -> int:
    config = plan.launch.config
    for name in plan.unset_variables():
        os.environ.pop(name, None)
    for path, text in plan.files().items():
        path.write_text(text)
    for preparation in plan.preparations():
        subprocess.run(preparation, check=True)
    stopping = threading.Event()
    with ProcessGroup(plan.folder, config.drain_grace_secs + config.drain_timeout_secs) as group:
        try:
            for command in plan.commands():
                group.start(command)
            wait_until_listed(plan, group)
            # On a thread, so that a slow answer delays no Ctrl-C.
            threading.Thread(target=announce, args=(plan, stopping), daemon=True).start()
            # Only from here on, since an engine that has never served would fail again.
            watched = EngineRestarts(group) if plan.launch.restart_engines else group
            while True:
                watched.check()
                time.sleep(POLL_SECS)
        except KeyboardInterrupt:
            say("open requests may finish; press Ctrl-C again to stop at once")
            failure = None
        except (ProcessDied, OSError) as error:
            say(failure := str(error))
        stopping.set()
    say(f"stopped, because {failure}" if failure else "stopped")
    return 1 if failure else 0
