"""Which answers are still on their way out, according to the kernel's table of TCP sockets.

Workaround, to 1.7: Dynamo takes an answer's last chunks into queues that it does not show. But it
opens one connection for each answer, and chunks wait only while that connection is full.
"""

import os
import socket
import struct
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


def _our_descriptors() -> dict[str, int]:
    """By inode."""
    found = {}
    for descriptor in Path("/proc/self/fd").glob("*"):
        with suppress(OSError):
            inode = os.readlink(descriptor).removeprefix("socket:[").removesuffix("]")
            found[inode] = int(descriptor.name)
    return found


def _shut_down(descriptor: int, inode: str) -> None:
    """Through a copy, since Dynamo may close the number, and another socket take it, meanwhile."""
    with suppress(OSError):
        copy = os.dup(descriptor)
        if str(os.fstat(copy).st_ino) != inode:
            os.close(copy)
            return
        with socket.socket(fileno=copy) as connection:
            # Otherwise the kernel would keep what is unsent for as long as the peer stays.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            connection.shutdown(socket.SHUT_RDWR)


class SendQueues:
    """Remembers our connections, since Dynamo closes one after 10 s however much is unsent."""

    def __init__(self, engine_port: int) -> None:
        self._engine_port = engine_port
        self._outgoing: set[tuple[str, str]] = set()
        self._stalled_for: dict[tuple[str, int], int] = {}

    def count_waiting(self) -> int:
        return len(self._waiting(_our_descriptors()))

    def cut_longest_stalled(self, count: int) -> int:
        """Dynamo has no other way to end a send that waits. Returns how many there were.

        A connection is stalled for as many calls as it has had the same number of unsent bytes.
        """
        descriptors = _our_descriptors()
        self._outgoing.clear()
        waiting = [(row.inode, row.unsent_bytes) for row in self._waiting(descriptors)]
        self._stalled_for = {key: self._stalled_for.get(key, -1) + 1 for key in waiting}
        stalled = [key for key, calls in self._stalled_for.items() if calls]
        longest = sorted(stalled, key=self._stalled_for.__getitem__, reverse=True)[:count]
        for inode, _ in longest:
            _shut_down(descriptors[inode], inode)
        return len(longest)

    def _waiting(self, descriptors: dict[str, int]) -> list[_Socket]:
        """Connections that we opened, and whose peer is there but has not taken all yet."""
        rows = list(_all_sockets())
        ours = [row for row in rows if row.inode in descriptors]
        listening = {_port(row.local) for row in ours if row.state == _LISTENING}
        for row in ours:
            if _port(row.local) not in listening and _port(row.remote) != self._engine_port:
                self._outgoing.add((row.local, row.remote))
        waiting = (row for row in rows if row.unsent_bytes and not row.retransmits)
        return [row for row in waiting if (row.local, row.remote) in self._outgoing]
