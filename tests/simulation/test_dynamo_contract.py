"""What we rely on in Dynamo's runtime, held against the real one and against its stand-in."""

import asyncio
import os
import signal
from contextlib import closing
from dataclasses import replace
from unittest import mock

import pytest

from sidecar.common import Role
from sidecar.dynamo_io import cards
from sidecar.dynamo_io.errors import (
    DynamoError,
    Failed,
    LeaseLost,
    NoAnswer,
    NoSuchCard,
    NotRegistered,
    Overloaded,
    Refused,
    bounded,
    typed_errors,
)
from sidecar.dynamo_io.runtime import Context, Endpoint, Runtime
from sidecar.dynamo_io.servers import Planes
from sidecar.tools.up.commands import loopback_variables
from sidecar.worker.membership.conflicts import CardSummary
from sidecar.worker.membership.registration import INSTANCE_LEAD_SECS
from sidecar.worker.translate.errors import ErrorKind, RequestError
from tests.support.ports import free_port
from tests.support.services import revoke_lease, start_etcd
from tests.support.simulation.clock import Process
from tests.support.simulation.dynamo import Dynamo
from tests.support.stack import Stack
from tests.support.waiting import eventually


class Contract:
    """A subclass gives the fixture `discovery`, with `revoke(worker_id)` and `pause()`."""

    @pytest.fixture
    async def open_endpoint(self, discovery):
        """Each is on a runtime of its own, as in a process of its own."""
        path, runtimes = f"test{free_port()}.backend.generate", []

        def opened():
            runtimes.append(Runtime(Planes("etcd", "tcp", "zmq")))
            return Endpoint(runtimes[-1], path)

        yield opened
        for runtime in runtimes:
            runtime.shutdown()
        await asyncio.wait_for(asyncio.gather(*self.serving), 30)

    @pytest.fixture
    async def pair(self, open_endpoint):
        """A worker that serves `handle`, and a caller that sees it."""
        worker, caller = open_endpoint(), open_endpoint()
        self.serving.append(asyncio.create_task(worker.serve(self.handle)))
        await caller.watch()
        await eventually(lambda: caller.instances == [worker.worker_id])
        return worker, caller

    @pytest.fixture
    def card(self, toy_model):
        return cards.Card(toy_model, "toy", ("chat", "completions"))

    def setup_method(self):
        self.serving = []
        self.contexts = []

    async def handle(self, request, context, response_sender=None):
        self.contexts.append(context)
        if request.get("waits"):
            await eventually(context.is_stopped)
        elif kind := request.get("error"):
            response_sender.send(RequestError(ErrorKind[kind], "why").as_chunk())
        else:
            response_sender.send({"id": context.id(), "request": request})
        response_sender.close()
        return
        yield

    async def test_an_instance_comes_and_goes_and_is_called_only_while_it_is_listed(self, pair):
        worker, caller = pair
        reply = await caller.ask(worker.worker_id, 30, {"a": (1, None)}, "named")
        assert reply == [{"id": "named", "request": {"a": [1, None]}}]
        with pytest.raises(DynamoError, match="not found"):
            await caller.ask(worker.worker_id + 1, 30)
        for _ in range(2):
            await worker.remove_instance()
        await eventually(lambda: not caller.instances)
        with pytest.raises(NoAnswer):
            await caller.ask(worker.worker_id, 0.1)
        await worker.add_instance()
        await eventually(lambda: caller.instances)
        # As the sidecar does, since no condition shows that the caller has cleared its tombstone.
        await asyncio.sleep(INSTANCE_LEAD_SECS)
        assert await caller.ask(worker.worker_id, 30)

    async def test_a_workers_error_reaches_its_caller_with_its_kind(self, pair):
        worker, caller = pair
        expected = {
            "REJECTED": (Refused, "why"),
            "OVERLOADED": (Overloaded, "CapacityExhausted: why"),
            "STALLED": (Overloaded, "CapacityExhausted: why"),
            "FAILED": (Failed, "Internal: why"),
            "TIMED_OUT": (DynamoError, "DeadlineExceeded: why"),
            "INCOMPLETE": (DynamoError, "Unavailable: why"),
            "UNREACHABLE": (DynamoError, "Unavailable: why"),
        }
        for kind, (error, text) in expected.items():
            with pytest.raises(DynamoError) as raised:
                await caller.ask(worker.worker_id, 30, {"error": kind})
            assert (kind, raised.type, str(raised.value)) == (kind, error, text)

    @pytest.mark.parametrize("kind", ["ENGINE_DOWN", "SHUTTING_DOWN"])
    async def test_after_these_errors_a_caller_avoids_the_worker(self, pair, kind):
        worker, caller = pair
        with pytest.raises(DynamoError, match=r"^Unavailable: why"):
            await caller.ask(worker.worker_id, 30, {"error": kind})
        with pytest.raises(NoAnswer):
            await caller.ask(worker.worker_id, 0.2)
        assert len(self.contexts) == 1

    async def test_a_stream_keeps_its_requests_id_and_is_stopped_by_its_own_context(self, pair):
        worker, caller = pair
        outer = Context("outer")
        chunks = await caller.stream(worker.worker_id, {"a": 1}, outer.detached("outer"))
        assert [chunk async for chunk in chunks] == [{"id": "outer", "request": {"a": 1}}]
        waiting = await caller.stream(
            worker.worker_id, {"waits": True}, inner := outer.detached("b")
        )
        await eventually(lambda: len(self.contexts) == 2)
        inner.stop_generating()
        await eventually(self.contexts[1].is_stopped)
        assert not outer.is_stopped()
        await waiting.aclose()

    async def test_a_caller_that_leaves_stops_the_workers_context(self, pair):
        worker, caller = pair
        asking = asyncio.create_task(caller.ask(worker.worker_id, 30, {"waits": True}))
        await eventually(lambda: self.contexts)
        assert not self.contexts[0].is_stopped()
        asking.cancel()
        await eventually(self.contexts[0].is_stopped)

    @pytest.mark.parametrize("role", Role)
    async def test_a_peer_reads_a_card_as_it_was_written_until_it_is_removed(
        self, open_endpoint, card, role
    ):
        worker, peer = open_endpoint(), open_endpoint()
        runtime = {"context_length": 99, "tool_call_parser": "hermes", "runtime_data": {"a": 1}}
        card = replace(card, role=role, block_size=32, runtime=runtime)
        await cards.add_card(worker, card, {"slow"})
        with closing(cards.CardWatch(peer)) as watch:
            written = await until_read(watch, lambda found: found.get(worker.worker_id))
            read = CardSummary.read(written)
            assert read == replace(CardSummary.expected(card, written), taints={"slow"})
            assert (read.model_name, read.block_size, read.context_length) == ("toy", 32, 99)
            await cards.set_taints(worker, {"eu"})
            await until_read(watch, lambda found: "eu" in str(found.get(worker.worker_id)))
            await cards.remove_card(worker)
            await until_read(watch, lambda found: not found)
        with pytest.raises(NoSuchCard):
            await cards.set_taints(worker, set())

    async def test_a_worker_is_found_by_its_cards_data_only_while_it_has_an_instance(
        self, pair, card
    ):
        worker, caller = pair
        await cards.add_card(worker, replace(card, runtime={"runtime_data": {"a": "b"}}), set())
        assert await caller.find("a", "b", 30) == worker.worker_id
        assert await caller.find("a", "other", 0.1) is None
        await worker.remove_instance()
        await eventually(lambda: not caller.instances)
        assert await caller.find("a", "b", 0.1) is None

    async def test_all_goes_with_a_lease_and_nothing_can_be_registered_again(
        self, discovery, pair, card
    ):
        worker, caller = pair
        await cards.add_card(worker, card, set())
        discovery.revoke(worker.worker_id)
        await eventually(lambda: not caller.instances)
        with pytest.raises(NoSuchCard):
            await cards.set_taints(worker, set())
        with pytest.raises(LeaseLost):
            await cards.add_card(worker, card, set())
        with pytest.raises(DynamoError) as raised:
            await worker.add_instance()
        # Only a card's error names the lease.
        assert raised.type is DynamoError
        with pytest.raises(NotRegistered), typed_errors():
            await worker.sibling("other").native.serve_endpoint(self.handle)

    async def test_a_runtime_that_cannot_renew_its_lease_shuts_down(
        self, discovery, open_endpoint, monkeypatch
    ):
        monkeypatch.setenv("ETCD_LEASE_TTL", "4")
        worker = open_endpoint()
        self.serving.append(asyncio.create_task(worker.serve(self.handle)))
        await worker.watch()
        await eventually(lambda: worker.lists_us)
        discovery.revoke(worker.worker_id)
        await eventually(self.serving[0].done)

    async def test_a_runtime_that_shuts_down_stops_serving_and_is_unlisted(self, pair):
        worker, caller = pair
        worker.runtime.shutdown()
        await eventually(lambda: self.serving[0].done() and not caller.instances)

    async def test_while_discovery_is_silent_calls_to_it_wait_and_requests_go_on(
        self, discovery, pair
    ):
        worker, caller = pair
        resume = discovery.pause()
        try:
            with pytest.raises(NoAnswer):
                await bounded(cards.ask_etcd(worker), 0.3)
            assert await caller.ask(worker.worker_id, 30)
        finally:
            resume()
        await cards.ask_etcd(worker)


async def until_read(watch, condition):
    for _ in range(1500):
        if result := condition(await watch.read()):
            return result
        await asyncio.sleep(0.01)
    pytest.fail("timed out waiting for the cards")


class TestTheStandIn(Contract):
    @pytest.fixture
    async def discovery(self, clock, monkeypatch):
        def pause():
            gate = Process.current().host.reaches_discovery
            gate.clear()
            return gate.set

        return mock.Mock(revoke=Dynamo(monkeypatch).revoke_lease, pause=pause)


@pytest.fixture(scope="module")
def etcd(tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("etcd")) as stack:
        stack.variables |= start_etcd(stack)
        yield stack


@pytest.mark.integration
class TestTheRealRuntime(Contract):
    @pytest.fixture
    def discovery(self, etcd):
        def pause():
            etcd.process("etcd").freeze()
            return lambda: etcd.process("etcd").signal(signal.SIGCONT)

        address = {"ETCD_ENDPOINTS": etcd.variables["ETCD_ENDPOINTS"]}
        with mock.patch.dict(os.environ, loopback_variables(etcd.folder / "unused") | address):
            yield mock.Mock(revoke=lambda worker_id: revoke_lease(etcd, worker_id), pause=pause)
