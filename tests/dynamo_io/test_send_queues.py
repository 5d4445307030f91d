"""What the kernel's table of sockets says of answers that are still on their way."""

import itertools
import socket
from contextlib import ExitStack

import pytest

from sidecar.dynamo_io.connections import SendQueues, StalledAnswers, reset_silent
from tests.support.waiting import wait_until


def fill(sender):
    sender.setblocking(False)
    with pytest.raises(BlockingIOError):  # noqa: PT012
        while True:
            sender.send(bytes(1 << 16))


@pytest.mark.parametrize(
    ("greeting", "count", "cut"),
    [(b"", 4, 4), (b"INFO {}\r\n", 4, 0), (b"", 3, 0)],
    ids=["answers", "NATS, etcd or ZMQ", "OTLP"],
)
def test_only_what_is_known_to_be_an_answer_is_cut(greeting, count, cut):
    with socket.create_server(("127.0.0.1", 0)) as server, ExitStack() as ends:
        for _ in range(count):
            ours = ends.enter_context(socket.create_connection(server.getsockname()))
            ends.enter_context(server.accept()[0]).sendall(greeting)
            fill(ours)
        wait_until(lambda: SendQueues(engine_port=0).count_waiting() == count)
        answers = StalledAnswers()
        totals = itertools.accumulate(answers.cut_longest(9) for _ in itertools.count())
        wait_until(lambda: next(totals) >= cut)
        assert any(itertools.islice(totals, 20)) == bool(cut)


def test_only_our_own_full_connections_count_even_after_they_are_closed(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        ours = socket.create_connection(("127.0.0.1", port))
        with server.accept()[0] as reader:
            queues = SendQueues(engine_port=0)
            fill(ours)
            wait_until(lambda: queues.count_waiting() == 1)
            assert SendQueues(engine_port=port).count_waiting() == 0
            monkeypatch.setenv("NATS_SERVER", f"nats://127.0.0.1:{port}")
            assert SendQueues(engine_port=0).count_waiting() == 0
            ours.close()
            assert queues.count_waiting() == 1
            reader.makefile("rb").read()
            wait_until(lambda: queues.count_waiting() == 0)


def test_connections_to_a_server_are_reset_only_if_all_of_them_are_silent():
    with socket.create_server(("127.0.0.1", 0)) as server, ExitStack() as ends:
        port = server.getsockname()[1]
        ours = [ends.enter_context(socket.create_connection(("127.0.0.1", port), 30)) for _ in "ab"]
        for _ in ours:
            ends.enter_context(server.accept()[0])
        assert not reset_silent({port}, 3600)
        wait_until(lambda: reset_silent({port}, 0.05), "a silence")
        assert [connection.recv(1) for connection in ours] == [b"", b""]


def has_no_window(connection):
    """Whether the peer has said that it takes no more, by TCP_INFO's `tcpi_snd_wnd`."""
    return connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 232)[228:] == bytes(4)


def test_only_so_many_are_cut_and_first_those_that_stalled_first():
    def is_reset(connection):
        return connection.getsockopt(socket.SOL_SOCKET, socket.SO_LINGER) != 0

    def settled():
        """Each look adds to the time for which a connection has stood still."""
        assert answers.cut_longest(0) == 0
        waits = sorted(answers._stalled_for.values())
        return len(waits) == count and waits[0] > 2

    with socket.create_server(("127.0.0.1", 0)) as server, ExitStack() as ends:
        # A buffer that grows would let a stalled connection move again.
        server.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        ours = [ends.enter_context(socket.create_connection(server.getsockname())) for _ in "abcd"]
        for _ in ours:
            ends.enter_context(server.accept()[0])
        answers = StalledAnswers()
        for count, connection in enumerate((ours[2], ours[0]), 1):  # noqa: B007
            fill(connection)
            # Until the kernel has passed on all that the peer has room for.
            wait_until(lambda connection=connection: has_no_window(connection))
            wait_until(settled)
        assert not any(map(is_reset, ours))
        assert answers.cut_longest(1) == 1
        assert list(map(is_reset, ours)) == [False, False, True, False]
