"""Ends what `up` has started, also when `up` is killed before it can do so itself.

Each child leads a POSIX session, which its own children stay in even when MPI moves them to other
process groups. As a program, this reads the leaders' ids until its input closes.
"""

import os
import shutil
import signal
import sys
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from sidecar.common import FAST_POLL_SECS, REPLY_SECS


def _members(leaders: Collection[int]) -> Iterator[int]:
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, ValueError):
            state, _, _, leader = (path / "stat").read_bytes().rpartition(b")")[2].split()[:4]
            if int(leader) in leaders and state != b"Z":
                yield int(path.name)


def kill_sessions(leaders: Collection[int]) -> None:
    # A process inside a GPU driver call can outlast SIGKILL.
    deadline = time.monotonic() + REPLY_SECS
    while (members := list(_members(leaders))) and time.monotonic() < deadline:
        for member in members:
            with suppress(ProcessLookupError, PermissionError):
                os.kill(member, signal.SIGKILL)
        time.sleep(FAST_POLL_SECS)


if __name__ == "__main__":
    # A negative id takes one back, since the kernel may give it to another process.
    ids = [int(line) for line in sys.stdin]
    kill_sessions([pid for pid in ids if pid > 0 and ids.count(pid) > ids.count(-pid)])
    shutil.rmtree(sys.argv[1], ignore_errors=True)
