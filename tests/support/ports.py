"""Free ports for processes that bind them later."""

import itertools
import os
import socket

# Below the range that the kernel hands to outgoing connections, with a share for each test worker.
_SHARE = 1000
_FIRST = 12000 + os.getpid() % 20 * _SHARE
_offsets = itertools.cycle(range(_SHARE))
_claims = []


def _claim(port):
    """An abstract socket name keeps other test processes off the port until we exit."""
    claim = socket.socket(socket.AF_UNIX)
    try:
        claim.bind(f"\0trtllm-sidecar-test-port-{port}")
        with socket.socket() as probe:
            # A child that another thread starts just now holds the probe open until its exec.
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(("127.0.0.1", port))
    except OSError:
        claim.close()
        return False
    _claims.append(claim)
    if len(_claims) > 200:
        _claims.pop(0).close()
    return True


def free_port(count=1):
    """The first of `count` free ports in a row."""
    for _ in range(_SHARE):
        first = _FIRST + next(_offsets)
        if all(_claim(port) for port in range(first, first + count)):
            return first
    raise RuntimeError("no free port")
