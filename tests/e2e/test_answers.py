"""Checks of answers among real peers. tests/health has their decisions."""

import json

import pytest

from tests.support.kv import Place, Router, event_options, wait_subscribed, worker_id
from tests.support.real_model import MODEL
from tests.support.stack import Stack
from tests.support.waiting import wait_until

OFTEN = {"answer_check_secs": 1}


def fleet_status(stack):
    return json.loads(stack.command("status", "--json").stdout)


def checked(worker, times=1, timeout=30):
    worker.wait_for_status(lambda status: status["engine"], timeout=150)
    goal = worker.metric("sidecar_answer_checks_total") + times
    wait_until(lambda: worker.metric("sidecar_answer_checks_total") >= goal, "checks", timeout)


def test_a_changed_engine_is_judged_while_cordoned_and_a_wrong_one_leaves(stack):
    old = stack.worker(sidecar=OFTEN, **event_options(1))
    changed = {"vocab_size": 1025, "max_batch_size": 64, **event_options(1)}
    new = stack.worker(sidecar=OFTEN | {"start_cordoned": True}, **changed)
    router = Router(stack.frontend(router_mode="kv").wait_ready())
    wait_subscribed(old.engine)
    checked(old, times=2)
    checked(new)
    status = fleet_status(stack)
    assert [found["kind"] for found in status["findings"]] == ["different_answers"]
    assert all(worker["answer_distance"] > 1 for worker in status["workers"])
    assert "max_batch_size 64" in stack.command("status").stdout
    assert new.engine.state["calls"] == 0

    # The blocks of the checks mislead no router.
    place = Place(worker_id(old), 0)
    orphans = old.metric("sidecar_kv_orphaned_blocks_total")
    checked(old, times=2)
    router.assert_finds(router.store(place), place)
    assert old.metric("sidecar_kv_orphaned_blocks_total") == orphans

    assert stack.command("uncordon", new.name).returncode == 0
    old.engine.post("condition", answers="other_cache")
    assert "from its cache" in old.wait_for_state("ejected")["reason"]


@pytest.mark.exhaustive
@pytest.mark.timeout(600)
def test_faults_of_a_real_model_are_found(tmp_path):
    with Stack(tmp_path, model=MODEL) as stack:
        worker = stack.worker(sidecar=OFTEN, source="cpu")
        checked(worker, timeout=60)
        for condition, text in (
            ({"answers": "nan"}, "NaN"),
            ({"answers": "other_cache"}, "from its cache"),
            ({"zeroed_layer": 18}, "its engine"),
        ):
            assert fleet_status(stack)["findings"] == []
            worker.engine.post("condition", **condition)
            wait_until(lambda: worker.metric("sidecar_wrong_answers"), str(condition), 90)
            (finding,) = fleet_status(stack)["findings"]
            assert (finding["kind"], text in finding["problem"]) == ("wrong_answers", True)
            worker.engine.post("condition")
            wait_until(lambda: not worker.metric("sidecar_wrong_answers"), "the mend", 90)
