"""Runs a plan: starts it, and watches it until the end."""

import subprocess
import threading
import time

from sidecar.launch.announcement import announce
from sidecar.launch.commands import StackPlan
from sidecar.launch.processes import ProcessDied, ProcessGroup, say
from sidecar.launch.readiness import POLL_SECS, wait_until_listed


def supervise(plan: StackPlan) -> int:
    config = plan.launch.config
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
            while True:
                group.check()
                time.sleep(POLL_SECS)
        except KeyboardInterrupt:
            say("open requests may finish; press Ctrl-C again to stop at once")
            failure = None
        except (ProcessDied, OSError) as error:
            say(failure := str(error))
        stopping.set()
    say(f"stopped, because {failure}" if failure else "stopped")
    return 1 if failure else 0
