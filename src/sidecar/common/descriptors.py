"""File descriptors. Each open request takes one, and each rank's KV events about fifteen."""

import os
import resource
from contextlib import ExitStack

# What Linux allows by default, for a hard limit that is unlimited.
_MOST = 1 << 20


def in_use() -> set[int]:
    # The listing's own is among the names, and is closed by now.
    return {int(name) for name in os.listdir("/dev/fd") if os.path.lexists(f"/dev/fd/{name}")}


def raise_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    highest = _MOST if hard == resource.RLIM_INFINITY else min(hard, _MOST)
    if soft != resource.RLIM_INFINITY and soft < highest:
        resource.setrlimit(resource.RLIMIT_NOFILE, (highest, hard))


def reserve() -> int:
    """What requests must leave for probes, discovery and KV events."""
    return min(max(limit() // 8, 32), 512)


def limit() -> int:
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return _MOST if soft == resource.RLIM_INFINITY else soft


def are_running_low() -> bool:
    """A new descriptor gets the lowest free number, so all below it are in use."""
    try:
        os.close(lowest_free := os.eventfd(0))
    except OSError:
        return True
    return lowest_free >= limit() - reserve()


def are_free(count: int) -> bool:
    with ExitStack() as taken:
        try:
            for _ in range(count):
                taken.callback(os.close, os.eventfd(0))
        except OSError:
            return False
    return True


def exhaustion() -> str:
    return (
        f"the sidecar has used up its {limit()} file descriptors, and a new request would get no "
        "answer; raise its hard limit (ulimit -Hn, or LimitNOFILE in systemd)"
    )
