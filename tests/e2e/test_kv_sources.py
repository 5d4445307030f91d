"""Each way of finding an engine's KV events, with the real router behind it."""

import json

import pytest

from tests.support.kv import Place, Router, event_options, wait_subscribed, worker_id
from tests.support.ports import free_port
from tests.support.stack import status_of
from tests.support.waiting import wait_until

pytestmark = pytest.mark.usefixtures("no_answer_checks")


def start_router(stack):
    return Router(stack.frontend(router_mode="kv").wait_ready())


def block_size_on_card(stack):
    return stack.wait_for_card()["card_json"]["kv_cache_block_size"]


@pytest.mark.parametrize("named_by", ["file", "flag", "ipc"])
def test_an_engine_that_does_not_advertise(stack, named_by):
    live, replay = (f"tcp://127.0.0.1:{free_port()}" for _ in range(2))
    if named_by == "ipc":
        live = f"ipc://@kv-{free_port()}"
    sidecar = {"kv_events_endpoint": live, "kv_events_replay_endpoint": replay}
    if named_by == "file":
        events = {
            "enable_kv_cache_events": True,
            "endpoint": live.replace("127.0.0.1", "*"),
            "topic": "kv",
        }
        cache = {"use_kv_cache_manager_v2": True, "kv_events_config": events}
        (path := stack.folder / "engine.yaml").write_text(json.dumps({"kv_cache_config": cache}))
        sidecar = {"extra_engine_args": path}
    engine = {"kv_events_endpoint": live, "kv_replay_endpoint": replay, "kv_topic": "kv"}
    worker = stack.worker(
        generation="1.3", sidecar={**sidecar, "publish_kv_events": True}, **engine
    )
    router, place = start_router(stack), Place(worker_id(worker), 0)
    wait_subscribed(worker.engine)
    router.assert_finds(router.store(place), place)


def test_without_a_replay_socket_a_gap_clears_the_rank(stack):
    worker = stack.worker(**event_options(1, replay=False))
    router, place = start_router(stack), Place(worker_id(worker), 0)
    wait_subscribed(worker.engine)
    prefix = router.store(place)
    router.assert_finds(prefix, place)
    worker.engine.post("kv", lose=1, evict=10**6)
    router.assert_forgot(prefix, place)
    assert worker.metric("sidecar_kv_clears_total", reason="gap") == 1


@pytest.mark.exhaustive
def test_a_source_that_stays_away_is_cleared_and_then_rebuilt(stack):
    worker = stack.worker(**event_options(1))
    router, place = start_router(stack), Place(worker_id(worker), 0)
    router.assert_finds(prefix := router.store(place), place)
    worker.engine.post("kv", connected=False)
    wait_until(lambda: not router.ask(prefix, place).believed, "the clear")
    assert worker.metric("sidecar_kv_clears_total", reason="unreachable") == 1
    worker.engine.post("kv", connected=True)
    router.assert_finds(prefix, place)


def test_the_card_has_capacity_for_each_rank_and_a_block_size_only_with_events(stack):
    engine = stack.engine(kv_blocks=500, tokens_per_block=64, **event_options())
    relaying = stack.sidecar(engine)
    assert block_size_on_card(stack) == 64
    card = stack.wait_for_card()["card_json"]["runtime_config"]
    assert (card["total_kv_blocks"], card["data_parallel_size"]) == (500, 2)
    wait_subscribed(engine)
    relaying.signal()
    assert relaying.exit_code() == 0
    wait_subscribed(engine, 0)
    stack.sidecar(engine, disable_kv_events=True).wait_until_it_serves()
    assert block_size_on_card(stack) == 16  # Dynamo's own default
    assert [stream["subscribers"] for stream in engine.state["kv_streams"]] == [0, 0]


def test_a_restart_with_another_block_size_registers_again(stack):
    worker = stack.worker(**event_options())
    worker.wait_for_state("serving")
    worker.engine.kill()
    worker.engine.command.append("--tokens-per-block=64")
    worker.engine.start()
    wait_until(lambda: [c["card_json"]["kv_cache_block_size"] for c in stack.cards()] == [64])
    worker.wait_for_state("serving")
    start_router(stack).frontend.complete([12] * 129, max_tokens=1)
    wait_until(lambda: worker.metric("sidecar_kv_stored_blocks_total") == 2, "the new blocks")


def test_events_of_another_block_size_are_reported(stack):
    worker = stack.worker(sidecar={"kv_block_size": 16}, **event_options(1))
    stack.frontend().wait_ready().complete([12] * 100, max_tokens=1)
    assert wait_until(lambda: worker.metric("sidecar_kv_mismatches_total")) == 1


def start_follower(stack, port):
    probe_port = free_port()
    follower = stack.sidecar(f"127.0.0.1:{port}", relay_only=True, probe_port=probe_port)
    return follower, lambda: status_of(f"http://127.0.0.1:{probe_port}/ready")


def test_by_default_the_leader_collects_every_node(stack):
    port = free_port()
    leader = stack.worker(follower_port=port, **event_options())
    router, place = start_router(stack), Place(worker_id(leader), 1)
    wait_subscribed(leader.engine, 1)
    router.assert_finds(router.store(place), place)


def test_a_follower_relays_its_ranks_under_the_leaders_id(stack):
    port = free_port()
    options = {"follower_port": port, "sidecar": {"kv_events_local_only": True}}
    leader = stack.worker(**options, **event_options())
    follower, readiness = start_follower(stack, port)
    router, place = start_router(stack), Place(worker_id(leader), 1)
    wait_until(lambda: readiness() == 200, "the follower")
    spare, _ = start_follower(stack, port)
    spare.wait_for_log("another sidecar on this node")
    spare.kill()
    wait_subscribed(leader.engine, 1)
    assert leader.metric("sidecar_kv_source_connected") == 1
    router.assert_finds(prefix := router.store(place), place)

    # What is evicted while the follower is away must not stay with the router.
    follower.signal()
    assert follower.exit_code() == 0
    leader.engine.post("kv", rank=1, evict=10**6)
    follower.start()
    router.assert_forgot(prefix, place)

    leader.sidecar.signal()
    leader.sidecar.exit_code()
    leader.sidecar.start()
    router.assert_finds(prefix, place := Place(worker_id(leader), 1))

    leader.engine.kill()
    leader.wait_for_state("withdrawn")
    leader.engine.start()
    leader.wait_for_state("serving")
    router.assert_forgot(prefix, place)
    router.assert_finds(router.store(place), place)

    leader.sidecar.signal()
    leader.sidecar.exit_code()
    leader.sidecar.command.remove("--kv-events-local-only")
    leader.sidecar.start()
    wait_until(
        lambda: leader.probe("/ready") == 200 and leader.metric("sidecar_kv_source_connected") == 2
    )
    wait_until(lambda: readiness() == 503)
    wait_subscribed(leader.engine, 1)
