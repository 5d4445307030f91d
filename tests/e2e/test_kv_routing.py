"""The real KV router, in front of two workers with two ranks each."""

import signal

import pytest

from tests.support.kv import Place, Router, event_options, wait_subscribed, worker_id
from tests.support.services import start_nats
from tests.support.stack import Stack
from tests.support.tiers import exhaustive_but
from tests.support.waiting import wait_until

IMPATIENT = {"engine_freeze_timeout_secs": 2, "prefill_drain_secs": 0}


class Fleet:
    def __init__(self, stack, disaggregated):
        role = "prefill" if disaggregated else "agg"
        self.stack = stack
        self.workers = [
            stack.worker(role, sidecar=IMPATIENT, kv_buffer_steps=200, **event_options())
            for _ in range(2)
        ]
        if disaggregated:
            stack.worker("decode", **event_options())
        self.worker, self.engine = self.workers[0], self.workers[0].engine
        self.router = Router(stack.frontend(router_mode="kv").wait_ready(), disaggregated)
        for worker in self.workers:
            wait_subscribed(worker.engine)

    @property
    def places(self):
        return [Place(worker_id(worker), rank) for worker in self.workers for rank in range(2)]

    @property
    def place(self):
        """Rank 1 of the first worker, which the faults strike."""
        return self.places[1]

    def disturb(self, **what):
        self.engine.post("kv", rank=1, **what)

    def counts(self):
        names = ("gaps", "replays", "clears", "malformed")
        return {name: self.worker.metric(f"sidecar_kv_{name}_total", dp_rank="1") for name in names}

    def counted_since(self, before):
        return {name for name, count in self.counts().items() if count > before[name]}


@pytest.fixture(
    scope="module", params=exhaustive_but(["agg zmq", "disagg zmq", "agg nats"], "disagg zmq")
)
def fleet(request, tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("fleet")) as stack:
        if request.param.endswith("nats"):
            stack.variables |= start_nats(stack)
        yield Fleet(stack, request.param.startswith("disagg"))


def test_a_prefix_goes_to_the_worker_and_rank_that_hold_it(fleet):
    stored = {place: fleet.router.store(place) for place in fleet.places}
    for place, prefix in stored.items():
        fleet.router.assert_finds(prefix, place)
    assert fleet.worker.metric("sidecar_kv_batches_total", dp_rank="1") >= 2
    assert fleet.worker.metric("sidecar_kv_stored_blocks_total", dp_rank="1") >= 8
    assert fleet.worker.metric("sidecar_kv_source_connected") == 2


def test_a_lost_store_is_replayed(fleet):
    before = fleet.counts()
    fleet.disturb(lose=1)
    fleet.router.assert_finds(fleet.router.store(fleet.place), fleet.place)
    assert fleet.counted_since(before) == {"gaps", "replays"}


def test_a_lost_removal_is_replayed_even_when_no_batch_follows(fleet):
    prefix = fleet.router.store(fleet.place)
    fleet.router.assert_finds(prefix, fleet.place)
    before = fleet.counts()
    fleet.disturb(lose=1, evict=10**6)
    wait_until(lambda: fleet.counted_since(before) == {"gaps", "replays"}, "the repair")
    fleet.router.assert_forgot(prefix, fleet.place)


@pytest.mark.parametrize(("fault", "counted"), [("forget", "gaps"), ("garble", "malformed")])
def test_a_removal_that_is_gone_for_good_clears_that_rank_alone(fleet, fault, counted):
    router, (sibling, place, *_) = fleet.router, fleet.places
    dropped, kept = router.store(place), router.store(sibling)
    router.assert_finds(dropped, place)
    before = fleet.counts()
    fleet.disturb(evict=10**6, **{fault: 1})
    router.assert_forgot(dropped, place)
    assert fleet.counted_since(before) >= {"clears", counted}
    router.assert_finds(kept, sibling)
    router.assert_finds(router.store(place), place)


def test_a_reconnect_and_malformed_messages_lose_nothing(fleet):
    earlier, before = fleet.router.store(fleet.place), fleet.counts()
    fleet.disturb(connected=False)
    wait_until(lambda: fleet.worker.metric("sidecar_kv_source_connected") == 1, "the disconnection")
    meanwhile = fleet.router.store(fleet.place)
    fleet.disturb(connected=True)
    wait_subscribed(fleet.engine)
    for frames in ([""], ["", "00", "90"], ["", "00" * 8, "90", "90"], ["", "ff" * 8, "90"]):
        fleet.disturb(frames=frames)
    for prefix in (earlier, meanwhile):
        fleet.router.assert_finds(prefix, fleet.place)
    wait_until(lambda: fleet.counts()["malformed"] == before["malformed"] + 4, "the count")
    assert fleet.counts()["clears"] == before["clears"]


def test_a_restarted_frontend_gets_its_view_back(fleet):
    prefix, frontend = fleet.router.store(fleet.place), fleet.router.frontend
    frontend.kill()
    frontend.start()
    frontend.wait_ready()
    fleet.router.assert_finds(prefix, fleet.place)


def test_an_engine_that_was_only_frozen_keeps_its_prefixes(fleet):
    place = fleet.place
    prefix = fleet.router.store(place)
    fleet.engine.signal(signal.SIGSTOP)
    fleet.worker.wait_for_state("withdrawn")
    fleet.engine.signal(signal.SIGCONT)
    fleet.router.assert_finds(prefix, fleet.place)


def test_a_sidecar_that_starts_late_learns_what_is_cached(fleet):
    prefix = fleet.router.store(fleet.place)
    fleet.worker.sidecar.signal()
    fleet.worker.sidecar.exit_code()
    fleet.worker.sidecar.start()
    fleet.router.assert_finds(prefix, fleet.place)


@pytest.mark.exhaustive
def test_after_the_replay_buffer_has_expired_dropped_prefixes_are_forgotten(fleet):
    old = fleet.router.store(fleet.place)
    fleet.disturb(lose=10**6, evict=10**6)
    place = fleet.place
    for _ in range(201):
        fleet.router.store(place)
    fleet.disturb(lose=0)
    fleet.router.assert_forgot(old, place)
    fleet.router.assert_finds(fleet.router.store(place), place)


def test_nothing_of_a_restarted_engine_remains(fleet):
    places = fleet.places
    stored = [fleet.router.store(place) for place in places]
    fleet.router.settle(fleet.place)
    fleet.engine.kill()
    fleet.worker.wait_for_state("withdrawn")
    fleet.engine.start()
    assert fleet.places == places
    for place, prefix in zip(places[:2], stored, strict=False):
        fleet.router.assert_forgot(prefix, place)
        fleet.router.assert_finds(fleet.router.store(place), place)
    fleet.router.assert_finds(stored[3], places[3])
    assert fleet.worker.metric("sidecar_kv_clears_total", reason="restart") == 2
