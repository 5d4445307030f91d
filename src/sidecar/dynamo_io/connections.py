"""This process's TCP connections, according to the kernel. Dynamo shows none of its own."""

import os
import socket
import struct
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

_ESTABLISHED = "01"
_LISTENING = "0A"
# Of Linux's tcp_info, tcpi_last_data_recv and tcpi_bytes_received.
_RECEIVED = struct.Struct("=52xI72xQ")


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
