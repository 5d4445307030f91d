"""This process's TCP connections, according to the kernel, and the answers that wait in them.

Workaround, to 1.7: Dynamo shows neither its connections nor the queues that take an answer's last
chunks. But it opens one connection for each answer, and chunks wait only while that is full.
"""

import os
import socket
import struct
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from sidecar.dynamo_io.servers import ports_in

_ESTABLISHED = "01"
_LISTENING = "0A"
# Of Linux's tcp_info, tcpi_last_data_recv and tcpi_bytes_received.
_RECEIVED = struct.Struct("=52xI72xQ")
# A plain HTTP server is silent too, and an OTLP collector gets one connection for each signal.
FEWEST_TO_ONE_FRONTEND = 4


class Row(NamedTuple):
    """One connection in the kernel's table."""

    local: str
    remote: str
    state: str
    unsent_bytes: int
    retransmits: int
    inode: str

    @property
    def ports(self) -> tuple[int, int]:
        """Ours and the peer's."""
        return int(self.local.rpartition(":")[2], 16), int(self.remote.rpartition(":")[2], 16)


class Received(NamedTuple):
    silent_ms: int
    total_bytes: int


class Connections:
    """As they are now."""

    def __init__(self) -> None:
        self._descriptors: dict[str, int] = {}
        for descriptor in Path("/proc/self/fd").glob("*"):
            with suppress(OSError):
                inode = os.readlink(descriptor).removeprefix("socket:[").removesuffix("]")
                self._descriptors[inode] = int(descriptor.name)
        # With those of other processes, and those that are closed but have bytes unsent.
        self.rows = list(_read_table())
        self.ours = [row for row in self.rows if row.inode in self._descriptors]

    def opened_by_us(self) -> list[Row]:
        listening = {row.ports[0] for row in self.ours if row.state == _LISTENING}
        return [row for row in self.ours if row.ports[0] not in listening]

    def received(self, row: Row) -> Received | None:
        """None if it has been closed meanwhile, or the kernel does not say."""
        with suppress(OSError, struct.error), self._copy_of(row) as connection:
            info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _RECEIVED.size)
            return Received(*_RECEIVED.unpack(info))
        return None

    def reset(self, row: Row) -> None:
        with suppress(OSError), self._copy_of(row) as connection:
            # Otherwise the kernel would keep what is unsent for as long as the peer stays.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            connection.shutdown(socket.SHUT_RDWR)

    @contextmanager
    def _copy_of(self, row: Row) -> Iterator[socket.socket]:
        """Dynamo may close the number, and another file take it, meanwhile. That gives OSError."""
        copy = os.dup(self._descriptors[row.inode])
        if str(os.fstat(copy).st_ino) != row.inode:
            os.close(copy)
            raise FileNotFoundError(row.inode)
        with socket.socket(fileno=copy) as connection:
            yield connection


def reset_silent(ports: Collection[int], silent_secs: float) -> bool:
    """Resets our connections to these ports, if none of them has brought a byte for that long."""
    connections = Connections()
    rows = [row for row in connections.ours if row.state == _ESTABLISHED and row.ports[1] in ports]
    received = filter(None, map(connections.received, rows))
    if min((one.silent_ms for one in received), default=0) < silent_secs * 1000:
        return False
    for row in rows:
        connections.reset(row)
    return True


def _read_table() -> Iterator[Row]:
    for table in Path("/proc/self/net").glob("tcp*"):
        for line in table.read_text().splitlines()[1:]:
            _, local, remote, state, queues, _, retransmits, _, _, inode, *_ = line.split()
            unsent = int(queues.partition(":")[0], 16)
            yield Row(local, remote, state, unsent, int(retransmits, 16), inode)


def _is_backed_up(row: Row) -> bool:
    """Its peer is there, but has not taken all yet."""
    return bool(row.unsent_bytes) and not row.retransmits


class SendQueues:
    """For the drain, which had better wait for a connection too many than cut an answer short."""

    def __init__(self, engine_port: int) -> None:
        self._other_ports = {engine_port, *ports_in("ETCD_ENDPOINTS"), *ports_in("NATS_SERVER")}
        # Remembered, since Dynamo closes one after 10 s however much is unsent.
        self._outgoing: set[tuple[str, str]] = set()

    def count_waiting(self) -> int:
        connections = Connections()
        for row in connections.opened_by_us():
            if row.ports[1] not in self._other_ports:
                self._outgoing.add((row.local, row.remote))
        waiting = filter(_is_backed_up, connections.rows)
        return sum((row.local, row.remote) in self._outgoing for row in waiting)


class StalledAnswers:
    """Cuts only what is known to be an answer, by a peer that says nothing until it cancels one.
    The engine, etcd, NATS and ZMQ greet us first. So does any peer behind TLS, a frontend too."""

    def __init__(self) -> None:
        # For how many calls each has had the same number of unsent bytes.
        self._stalled_for: dict[Row, int] = {}

    def cut_longest(self, count: int) -> int:
        """Dynamo has no other way to end a send that waits. Returns how many there were."""
        connections = Connections()
        silent = [
            row
            for row in connections.opened_by_us()
            if (received := connections.received(row)) and not received.total_bytes
        ]
        to_peer = Counter(row.remote for row in silent)
        answers = (row for row in silent if to_peer[row.remote] >= FEWEST_TO_ONE_FRONTEND)
        waiting = filter(_is_backed_up, answers)
        self._stalled_for = {row: self._stalled_for.get(row, -1) + 1 for row in waiting}
        stalled = [row for row, calls in self._stalled_for.items() if calls]
        longest = sorted(stalled, key=self._stalled_for.__getitem__, reverse=True)[:count]
        for row in longest:
            connections.reset(row)
        return len(longest)
