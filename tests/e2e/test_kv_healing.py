"""The real router gets back what it has missed, and the sidecar stays within its descriptors."""

import random
import re
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest

from benchmarks.processes import descriptor_count
from tests.support.kv import BLOCK, Place, Router, event_options, new_prefix, worker_id
from tests.support.services import start_nats
from tests.support.stack import OURS, http
from tests.support.tiers import exhaustive_but
from tests.support.traffic import assert_whole_answer
from tests.support.waiting import wait_until

pytestmark = pytest.mark.usefixtures("no_answer_checks")

SYSTEM = [15] * 64


def start_router(stack, disaggregated=False):
    return Router(stack.frontend(router_mode="kv").wait_ready(), disaggregated)


@pytest.mark.parametrize(
    ("role", "layout"), exhaustive_but([("agg", "cpp"), ("prefill", "python")], ("agg", "cpp"))
)
def test_chats_under_a_system_prompt_from_before_the_sidecars_find_their_cache(stack, role, layout):
    options = {"hash_layout": layout, "kv_buffer_steps": 1, "sidecar": {"prefill_drain_secs": 0}}
    workers = [stack.worker(role, **options, **event_options(1)) for _ in range(3)]
    if role == "prefill":
        stack.worker("decode", **event_options(1))
    router = start_router(stack, role == "prefill")
    for worker in workers:
        place = Place(worker_id(worker), 0)
        wait_until(lambda place=place: router.ask(SYSTEM, place))
        # It pushes the system prompt's store out of the replay.
        router.store(place)
        worker.sidecar.signal()
        assert worker.sidecar.exit_code() == 0
        worker.sidecar.start()
    places = [Place(worker_id(worker), 0) for worker in workers]
    for place in places:
        router.settle(place)
    rng = random.Random(1)
    chats = [SYSTEM + [rng.randrange(10, 1000) for _ in range(4 * BLOCK)] for _ in range(24)]
    for number, chat in enumerate(chats):
        assert router.ask(chat, places[number % 3]).cached == 2
    for place in places:
        router.settle(place)
    second_turns = [router.ask(chat + [12] * BLOCK) for chat in chats]
    assert sum(turn.cached == 6 for turn in second_turns) >= 22
    assert [worker.metric("sidecar_kv_healed_blocks_total") for worker in workers] == [2, 2, 2]

    workers[0].engine.post("kv", evict=10**6)
    router.assert_forgot(chats[0], places[0])
    assert router.ask(chats[1], places[1]).believed == 6


def test_each_rank_heals_after_a_clear_and_tenants_have_affinity_apart(stack):
    workers = [stack.worker(**event_options()) for _ in range(2)]
    router = start_router(stack)
    first, second = Place(worker_id(workers[0]), 1), Place(worker_id(workers[1]), 0)
    prefix = new_prefix()
    tenants = {"a": first, "b": second}
    for salt, place in tenants.items():
        wait_until(lambda salt=salt, place=place: router.ask(prefix, place, cache_salt=salt))
        router.settle(place)
    for salt, place in tenants.items():
        assert router.ask(prefix, cache_salt=salt) == (place, 4, 4)
    assert router.ask(prefix, first, cache_salt="c")[1:] == (0, 0)
    assert router.ask(prefix, first)[1:] == (0, 0)

    workers[0].engine.post("kv", rank=1, forget=1)
    router.store(first)
    router.settle(first)
    assert router.ask(prefix, first, cache_salt="a")[1:] == (0, 4)
    longer = prefix + [12] * BLOCK
    router.ask(longer, first, cache_salt="a")
    router.settle(first)
    assert router.ask(longer, cache_salt="a") == (first, 5, 5)
    assert router.ask(prefix, first)[1:] == (0, 4)


def believed_without_storing(router, engine, prefix):
    """The engine makes no token for it, so that no further batch follows."""
    before = hit_rates(router)
    engine.inject("status", code="INVALID_ARGUMENT")
    assert router.ask(prefix) is None
    return hit_rates(router) > before


def hit_rates(router):
    metrics = http.get(f"{router.frontend.url}/metrics").text
    return sum(map(float, re.findall(r"(?m)^dynamo_\w*router_kv_hit_rate_sum.* (\S+)$", metrics)))


def test_a_last_removal_is_heard_although_nats_was_down_or_its_batch_is_too_large(stack):
    stack.variables |= start_nats(stack)
    worker = stack.worker(**event_options(1))
    router, place = start_router(stack), Place(worker_id(worker), 0)
    nats = stack.process("nats")
    for fault in ("nats", "size"):
        router.assert_finds(prefix := router.store(place), place)
        batches = worker.engine.state["kv_streams"][0]["batches"]
        assert believed_without_storing(router, worker.engine, prefix)
        if fault == "nats":
            relayed = worker.metric("sidecar_kv_batches_total")
            # Stopped first, so that the removal is written to a connection that then dies.
            nats.signal(signal.SIGSTOP)
            worker.engine.post("kv", evict=10**6)
            wait_until(lambda n=relayed: worker.metric("sidecar_kv_batches_total") > n)
            nats.kill()
            nats.start()
        else:
            worker.engine.post("kv", evict=10**6, padding=65 << 20)
        wait_until(lambda p=prefix: not believed_without_storing(router, worker.engine, p), fault)
        assert worker.engine.state["kv_streams"][0]["batches"] == batches + 1
    assert "it has more than 67108864 bytes" in worker.sidecar.log


def with_limit(limit):
    return ("prlimit", f"--nofile={limit}", *OURS)


def test_32_ranks_take_few_descriptors_and_a_low_soft_limit_is_raised(stack):
    worker = stack.worker(program=with_limit("256:4096"), step_ms=20, **event_options(32))
    frontend = stack.frontend(router_mode="kv").wait_ready()
    wait_until(lambda: worker.metric("sidecar_kv_source_connected") == 32)
    wait_until(lambda: descriptor_count(worker.sidecar.popen.pid) < 560, "an idle moment")
    with ThreadPoolExecutor(128) as clients:
        replies = clients.map(lambda _: frontend.post(prompt=[10], max_tokens=20), range(128))
    assert {reply.status_code for reply in replies} == {200}
    assert (worker.state_changes, worker.metric("sidecar_kv_clears_total")) == (["serving"], 0)


def test_a_worker_that_has_no_descriptor_left_says_so_and_comes_back(stack):
    # It idles with fewer than 50 to spare.
    worker = stack.worker(program=with_limit("230:230"), **event_options(8))
    frontend = stack.frontend()
    wait_until(
        lambda: worker.probe("/ready") == 200 and worker.metric("sidecar_kv_source_connected") == 8
    )
    # Requests are refused before it comes to this, so idle connections have to do it.
    address = "127.0.0.1", urlsplit(worker.system_url).port
    with ExitStack() as clients:
        for _ in range(80):
            clients.enter_context(socket.create_connection(address))
        worker.sidecar.wait_for_log(
            "now withdrawn: the sidecar has used up its 230 file descriptors"
        )
    worker.sidecar.wait_until_it_serves(2)
    assert_whole_answer(frontend.wait_ready())
    assert "relay failed" not in worker.sidecar.log
    assert not worker.metric("sidecar_kv_clears_total", reason="unreadable")
