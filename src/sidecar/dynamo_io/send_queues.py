"""Which answers are still on their way out, according to the kernel's table of TCP sockets.

Workaround, to 1.7: Dynamo takes an answer's last chunks into queues that it does not show. But it
opens one connection for each answer, and chunks wait only while that connection is full.
"""

from collections import Counter

from sidecar.dynamo_io.connections import Connections, Row
from sidecar.dynamo_io.servers import ports_in

# A plain HTTP server is silent too, and an OTLP collector gets one connection for each signal.
FEWEST_TO_ONE_FRONTEND = 4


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
