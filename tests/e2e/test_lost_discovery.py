"""A worker that discovery drops, or that its request plane no longer reaches.

These hold what real etcd and NATS do. tests/health/test_planes.py has the decisions.
"""

import os
import shutil
import signal
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from tests.support.kv import Place, Router, event_options, wait_subscribed, worker_id
from tests.support.ports import free_port
from tests.support.proxy import Proxy
from tests.support.services import revoke_lease, start_etcd, start_nats
from tests.support.stack import http
from tests.support.tiers import exhaustive_but
from tests.support.traffic import assert_whole_answer, open_streams
from tests.support.waiting import wait_until


def drop_from_etcd(stack, worker):
    revoke_lease(stack, worker_id(worker))


def drop_from_files(stack, worker):
    for entry in (stack.folder / "discovery").glob(f"v1/*/*{worker_id(worker):x}*"):
        entry.unlink()


@pytest.mark.parametrize("drop", exhaustive_but([drop_from_etcd, drop_from_files], drop_from_etcd))
def test_a_dropped_worker_finishes_its_stream_and_registers_again(stack, drop):
    if drop is drop_from_etcd:
        stack.variables.update(start_etcd(stack))
    worker = stack.worker(step_ms=10)
    frontend = stack.frontend().wait_ready()
    engine_id, old_id = worker.engine.state["instance_id"], worker_id(worker)
    taints = f"{worker.system_url}/engine/update/model_taints"
    http.post(taints, json={"taints": ["slow"]}).raise_for_status()
    with open_streams(frontend, [worker.engine], tokens=300, count=1), worker.engine.wedged():
        drop(stack, worker)
        status = worker.wait_for_reason("discovery has dropped this worker")
        assert (status["open_requests"], worker.probe("/ready")) == (1, 503)
    status = worker.wait_for_state("serving")
    assert (status["worker_id"] != old_id, status["engine"]["instance_id"]) == (True, engine_id)
    assert_whole_answer(frontend.wait_ready())
    if drop is drop_from_files:
        assert stack.wait_for_card()["card_json"]["runtime_config"]["taints"] == ["slow"]
    worker.sidecar.signal()
    assert worker.sidecar.exit_code() == 0


@pytest.mark.exhaustive
def test_an_etcd_that_goes_and_comes_back_empty(stack):
    stack.variables.update(start_etcd(stack), ETCD_LEASE_TTL="6")
    worker = stack.worker()
    frontend = stack.frontend().wait_ready()
    (etcd := stack.process("etcd")).kill()
    # The probes of the new process must pass, or a pod's engine would be restarted too.
    worker.wait_for_reason("etcd cannot be reached at 127.0.0.1", timeout=60)
    assert [worker.probe(path) for path in ("/live", "/engine/live", "/ready")] == [200, 200, 503]
    shutil.rmtree(stack.folder / "etcd")
    etcd.start()
    worker.wait_for_state("serving")
    # The frontend has lost its own lease, and needs its supervisor.
    frontend.kill()
    frontend.start()
    assert_whole_answer(frontend.wait_ready())


@pytest.mark.exhaustive
def test_a_worker_that_is_cut_off_from_etcd_is_unready_by_the_time_that_it_is_unlisted(stack):
    stack.variables.update(start_etcd(stack))
    with Proxy(urlsplit(stack.variables["ETCD_ENDPOINTS"]).port) as proxy:
        cut_off = {"ETCD_ENDPOINTS": f"http://{proxy.address}", "ETCD_LEASE_TTL": "8"}
        worker = stack.worker(variables=cut_off)
        frontend = stack.frontend().wait_ready()
        proxy.partitioned = True
        proxy.silence()
        wait_until(lambda: not frontend.answers(), "the lease to end")
        wait_until(lambda: worker.probe("/ready") != 200, "the worker to notice", 5)
        proxy.partitioned = False
        proxy.cut()
        frontend.wait_ready()
        worker.wait_for_state("serving")


@pytest.mark.parametrize("outage", exhaustive_but(["killed", "frozen"], "killed"))
def test_a_nats_outage(stack, outage):
    stack.variables.update(start_nats(stack), DYN_REQUEST_PLANE="nats")
    worker = stack.worker()
    frontend = stack.frontend().wait_ready()
    nats = stack.process("nats")
    nats.kill() if outage == "killed" else nats.signal(signal.SIGSTOP)
    assert worker.wait_for_reason("NATS cannot be reached at 127.0.0.1")["state"] == "withdrawn"
    assert (worker.probe("/ready"), worker.probe("/live")) == (503, 200)
    nats.start() if outage == "killed" else nats.signal(signal.SIGCONT)
    worker.wait_for_state("serving")
    assert_whole_answer(frontend.wait_ready())
    assert worker.state_changes == ["serving", "withdrawn", "serving"]


@pytest.mark.exhaustive
def test_an_idle_worker_on_nats_finds_its_own_pings_answered(stack):
    stack.variables.update(start_nats(stack), DYN_REQUEST_PLANE="nats")
    worker = stack.worker()
    worker.wait_for_state("serving")

    def pings():
        return worker.metric("dynamo_component_requests_total", dynamo_endpoint="sidecar_ping")

    wait_until(lambda: pings() == 2, "two pings", 60)
    assert (worker.state_changes, worker.metric("sidecar_requests_total")) == (["serving"], 0)
    worker.sidecar.signal()
    assert (worker.sidecar.exit_code(), "shutdown:" in worker.sidecar.log) == (0, False)


@pytest.mark.exhaustive
def test_nats_that_carries_only_events_is_no_reason_to_withdraw(stack):
    stack.variables.update(start_nats(stack))
    worker = stack.worker(step_ms=10)
    frontend = stack.frontend().wait_ready()
    stack.process("nats").kill()
    assert_whole_answer(frontend, 500)
    assert_whole_answer(frontend)
    assert worker.state_changes == ["serving"]


def test_a_relay_only_sidecar_that_loses_its_lease_relays_again(stack):
    stack.variables.update(start_etcd(stack))
    port = free_port()
    options = {"follower_port": port, "sidecar": {"kv_events_local_only": True}}
    leader = stack.worker(**options, **event_options())
    relay = stack.sidecar(f"127.0.0.1:{port}", relay_only=True)
    frontend = stack.frontend(router_mode="kv").wait_ready()
    relay.wait_until_it_serves()

    def relays():
        instances = http.get(f"{frontend.url}/health?instances=true").json().get("instances", ())
        return [one["instance_id"] for one in instances if one["endpoint"] == "kv_relay"]

    revoke_lease(stack, *wait_until(relays))
    relay.wait_until_it_serves(2)
    wait_subscribed(leader.engine)
    router, place = Router(frontend), Place(worker_id(leader), 1)
    router.assert_finds(router.store(place), place)


@pytest.mark.exhaustive
def test_restarts_in_place_leave_no_descriptor_behind(stack):
    stack.variables.update(start_etcd(stack))
    worker = stack.worker()
    folder = Path(f"/proc/{worker.sidecar.popen.pid}/fd")
    counts = []
    for restarts in range(3):
        worker.sidecar.wait_until_it_serves(restarts + 1)
        status = worker.wait_for_state("serving")
        # Sockets come and go.
        counts.append(sum("socket:" not in os.path.realpath(entry) for entry in folder.iterdir()))
        revoke_lease(stack, status["worker_id"])
    assert counts[2] <= counts[0] + 1


@contextmanager
def proxied_etcd(stack):
    stack.variables.update(start_etcd(stack))
    with Proxy(urlsplit(stack.variables["ETCD_ENDPOINTS"]).port) as proxy:
        yield proxy, {"ETCD_ENDPOINTS": f"http://{proxy.address}"}


@pytest.mark.exhaustive
def test_with_a_slow_etcd_a_worker_still_reads_its_peers_cards_first(stack):
    with proxied_etcd(stack) as (proxy, variables):
        proxy.round_trip_secs = 0.15
        options = {"sidecar": {"dyn_reasoning_parser": "qwen3"}, "variables": variables}
        decode = stack.worker("decode", guided_backend="xgrammar", **options)
        decode.wait_for_state("serving", 100)
        prefill = stack.worker("prefill", guided_backend="xgrammar", **options)
        frontend = stack.frontend().wait_ready()
        messages = [{"role": "user", "content": "w20"}]
        thinking = {"chat_template_kwargs": {"enable_thinking": True}, "max_tokens": 2}
        frontend.post("chat/completions", messages=messages, guided_choice=["w1"], **thinking)
        assert "structural_tag" in prefill.engine.last_request["guided"]
        wait_until(lambda: not prefill.status["warnings"])
        # The nightly always has that one.
        wait_until(lambda: all("admission gate" in text for text in decode.status["warnings"]))
        # It sees their cards before it registers its own.
        odd = stack.worker("decode", max_seq_len=2048, **options)
        odd.wait_for_reason("model card conflicts", 100)
        assert "Rejected incompatible" not in frontend.log


@pytest.mark.exhaustive
@pytest.mark.parametrize("how", ["killed", "silent"])
def test_an_etcd_that_is_away_for_five_seconds_costs_no_lease(stack, how):
    with proxied_etcd(stack) as (proxy, variables):
        port = free_port()
        leader = {"follower_port": port, "sidecar": {"kv_events_local_only": True}}
        worker = stack.worker(variables=variables, **leader, **event_options())
        relay = stack.sidecar(f"127.0.0.1:{port}", variables=variables, relay_only=True)
        relay.wait_until_it_serves()
        etcd = stack.process("etcd")
        if how == "killed":
            etcd.kill()
        else:
            # As behind a balancer: connections that are made meanwhile never pass a byte.
            proxy.partitioned = True
            proxy.cut()
        # The pause is the fault, and the one after it outlasts a lease that is not renewed.
        time.sleep(5)
        proxy.partitioned = False
        if how == "killed":
            etcd.start()
        time.sleep(32)
        assert_whole_answer(stack.frontend().wait_ready())
        assert worker.state_changes == relay.state_changes == ["serving"]
