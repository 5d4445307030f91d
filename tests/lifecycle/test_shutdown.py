"""The order of the steps, on parts that only record what is done to them."""

import asyncio
import itertools
import math
import socket
import time
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from sidecar.config import parse_config
from sidecar.dynamo_io.send_queues import SendQueues, StalledAnswers
from sidecar.lifecycle.health import Health, State
from sidecar.lifecycle.shutdown import Drain, Shutdown
from tests.support.waiting import eventually, wait_until


class Rig:
    def __init__(self, *flags, failing=()):
        self.done, self._failing = [], failing
        config = parse_config(["--grpc-endpoint=127.0.0.1:1", "--model-path=toy", *flags], {})
        self.registration = SimpleNamespace(
            has_instance=True, remove_card=self.step("card"), remove_instance=self.step("instance")
        )
        self.inflight = SimpleNamespace(
            idle=True, last_handoff_at=-math.inf, refusal=None, fail_all=self._abort
        )
        self.handler = SimpleNamespace(open_requests=0)
        self.health = Health(None, lambda *_: None)
        self.shutdown = Shutdown(self.health)
        self.shutdown.drain = Drain(config, self.registration, self.inflight, self.handler)

    def step(self, name):
        async def run():
            self.done.append(name)
            if name in self._failing:
                await self._failing[name]()

        return run

    def _abort(self, failure):
        self.done.append(f"abort, migrates={failure.kind.migrates}")
        self.handler.open_requests = 0

    def run(self):
        self.shutdown.closers = {
            f"closing {name}": self.step(name) for name in ("relay", "runtime")
        }
        return asyncio.create_task(self.shutdown.run())


async def test_nothing_is_closed_while_a_request_is_open():
    rig = Rig("--drain-grace-secs=0", "--drain-timeout-secs=3600")
    rig.handler.open_requests = 1
    caller = asyncio.create_task(rig.shutdown.request_and_wait())
    running = rig.run()
    await eventually(lambda: "instance" in rig.done)
    assert (rig.done, rig.health.state) == (["card", "instance"], State.DRAINING)
    assert not caller.done()
    rig.handler.open_requests = 0
    await asyncio.gather(running, caller)
    assert rig.done == ["card", "instance", "relay", "runtime"]


async def test_at_the_deadline_requests_are_aborted_before_anything_is_closed():
    rig = Rig("--drain-grace-secs=0", "--drain-timeout-secs=0")
    rig.handler.open_requests = 1
    await rig.run()
    assert rig.done == ["card", "instance", "abort, migrates=True", "relay", "runtime"]


async def test_a_step_that_fails_or_hangs_keeps_no_other_from_running(caplog):
    async def fail():
        raise OSError("no\netcd")

    rig = Rig("--drain-grace-secs=0", failing={"card": fail, "relay": asyncio.Event().wait})
    await rig.run()
    assert rig.done == ["card", "instance", "relay", "runtime"]
    assert [record.exc_info and record.exc_info[0] for record in caplog.records] == [OSError, None]


async def test_a_restart_waits_neither_for_routers_nor_for_handoffs():
    patience = ("drain-grace", "drain-timeout", "prefill-drain", "kv-transfer-timeout")
    rig = Rig(*(f"--{name}-secs=3600" for name in patience))
    rig.registration.has_instance = False
    rig.inflight.last_handoff_at = time.monotonic()
    rig.shutdown.request_restart("the lease is over")
    await rig.run()
    assert (rig.done[-1], rig.shutdown.restarts) == ("runtime", True)


@pytest.mark.parametrize("order", [("request", "request_restart"), ("request_restart", "request")])
async def test_a_wish_to_stop_beats_a_restart(order):
    shutdown = Rig().shutdown
    for wish in order:
        getattr(shutdown, wish)("why")
    assert (shutdown.requested.is_set(), shutdown.restarts) == (True, False)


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
