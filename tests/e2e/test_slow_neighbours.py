"""An engine or an etcd that is slow, or away for a moment, is not taken for dead."""

import signal
import time
from contextlib import contextmanager
from urllib.parse import urlsplit

import pytest

from tests.support.kv import event_options
from tests.support.ports import free_port
from tests.support.proxy import Proxy
from tests.support.services import revoke_lease, start_etcd
from tests.support.stack import side_by_side, with_constants
from tests.support.traffic import assert_whole_answer
from tests.support.waiting import wait_until


@contextmanager
def proxied_etcd(stack):
    stack.variables.update(start_etcd(stack))
    with Proxy(urlsplit(stack.variables["ETCD_ENDPOINTS"]).port) as proxy:
        yield proxy, {"ETCD_ENDPOINTS": f"http://{proxy.address}"}


def an_engine_whose_calls_each_take(stack, seconds):
    port = free_port()
    with Proxy(port) as proxy:
        proxy.round_trip_secs = seconds
        worker = stack.worker(sidecar={"grpc_endpoint": proxy.address}, port=port)
        worker.wait_for_state("serving", 100)
        assert_whole_answer(stack.frontend().wait_ready())
        assert worker.state_changes == ["serving"]
        assert "replacing a silent control" not in worker.sidecar.log


def legs_whose_etcd_has_a_round_trip_of(stack, seconds):
    with proxied_etcd(stack) as (proxy, variables):
        proxy.round_trip_secs = seconds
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


def etcd_away_for_five_seconds(stack, how):
    with proxied_etcd(stack) as (proxy, variables):
        port = free_port()
        leader = {"follower_port": port, "sidecar": {"kv_events_local_only": True}}
        worker = stack.worker(variables=variables, **leader, **event_options())
        relay = stack.sidecar(f"127.0.0.1:{port}", variables=variables, relay_only=True)
        relay.wait_for_log("now serving")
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
        assert (worker.state_changes, relay.log.count(": now ")) == (["serving"], 1)


def a_fleet_that_loses_its_leases_beside_a_mistyped_worker(stack, who):
    stack.variables.update(start_etcd(stack))
    good = [stack.worker() for _ in range(2)]
    ids = [worker.wait_for_state("serving", 100)["worker_id"] for worker in good]
    mistyped = {"context_length": 40, "drain_timeout_secs": 0}
    odd = stack.worker(program=with_constants(RESTART_SECS=25), sidecar=mistyped)
    odd_id = odd.wait_for_reason("model card conflicts", 100)["worker_id"]
    for worker_id in ids + [odd_id] * (who == "all"):
        revoke_lease(stack, worker_id)
    for worker in good:
        worker.sidecar.wait_for_log("now serving", count=2)
    assert_whole_answer(stack.frontend().wait_ready(), prompt=(10,) * 100)
    odd.wait_for_reason("model card conflicts")
    assert "now serving" not in odd.sidecar.log
    if who == "the fleet":
        for worker in good:
            worker.sidecar.signal(signal.SIGTERM)
        odd.wait_for_reason("takes over only after 25 s")
        odd.wait_for_state("serving", 60)


CASES = [
    (an_engine_whose_calls_each_take, 1),
    (an_engine_whose_calls_each_take, 3),
    (legs_whose_etcd_has_a_round_trip_of, 0.15),
    (etcd_away_for_five_seconds, "killed"),
    (etcd_away_for_five_seconds, "silent"),
    (a_fleet_that_loses_its_leases_beside_a_mistyped_worker, "the fleet"),
    (a_fleet_that_loses_its_leases_beside_a_mistyped_worker, "all"),
]


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    with side_by_side(CASES, tmp_path_factory) as outcomes:
        yield outcomes


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case[0].__name__}-{case[1]}")
def test(outcomes, case):
    outcomes[case].result()
