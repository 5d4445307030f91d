"""Which answers are still on their way out, according to the kernel's table of TCP sockets.

Dynamo takes an answer's last chunks into queues that it does not show. But it opens one
connection for each answer, and chunks wait in those queues only while that connection is full.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_LISTENING = "0A"


class _Socket(NamedTuple):
    local: str
    remote: str
    state: str
    unsent_bytes: int
    retransmits: int
    inode: str


def _port(address: str) -> int:
    return int(address.rpartition(":")[2], 16)


def _all_sockets() -> Iterator[_Socket]:
    for table in Path("/proc/self/net").glob("tcp*"):
        for row in table.read_text().splitlines()[1:]:
            _, local, remote, state, queues, _, retransmits, _, _, inode, *_ = row.split()
            unsent = int(queues.partition(":")[0], 16)
            yield _Socket(local, remote, state, unsent, int(retransmits, 16), inode)


def _our_inodes() -> set[str]:
    inodes = set()
    for descriptor in Path("/proc/self/fd").glob("*"):
        with suppress(OSError):
            inodes.add(os.readlink(descriptor).removeprefix("socket:[").removesuffix("]"))
    return inodes


class SendQueues:
    """Remembers our connections, since Dynamo closes one after 10 s however much is unsent."""

    def __init__(self, engine_port: int) -> None:
        self._engine_port = engine_port
        self._outgoing: set[tuple[str, str]] = set()

    def count_waiting(self) -> int:
        """Connections that we opened, and whose peer is there but has not taken all yet."""
        sockets = list(_all_sockets())
        inodes = _our_inodes()
        ours = [socket for socket in sockets if socket.inode in inodes]
        listening = {_port(socket.local) for socket in ours if socket.state == _LISTENING}
        for socket in ours:
            if _port(socket.local) not in listening and _port(socket.remote) != self._engine_port:
                self._outgoing.add((socket.local, socket.remote))
        waiting = (socket for socket in sockets if socket.unsent_bytes and not socket.retransmits)
        return sum((socket.local, socket.remote) in self._outgoing for socket in waiting)
