"""Ejection among real peers, behind the real frontend. tests/health has its decisions."""

import itertools
import json

import pytest

from tests.support.releases import install_release
from tests.support.services import start_etcd
from tests.support.stack import RUST, SAME_BLOCKS
from tests.support.waiting import wait_until

CUDA = {"kind": "error", "message": "CUDA error: an illegal memory access", "times": 10**6}


def eject(frontend, worker, **options):
    def is_ejected():
        frontend.post(prompt=[10, next(tokens)], max_tokens=4, **options)
        return worker.status["state"] == "ejected"

    tokens = itertools.cycle(range(10, 1000))
    worker.engine.inject(**CUDA)
    wait_until(is_ejected, "the ejection", 40)
    wait_until(lambda: all(frontend.answers() for _ in range(10)), "ten answers in a row")


@pytest.mark.exhaustive
def test_a_rust_peer_is_evidence_and_with_a_dead_engine_does_not_count(stack):
    stack.variables |= start_etcd(stack)
    sick, rust = stack.worker(), stack.worker(program=RUST, **SAME_BLOCKS)
    frontend = stack.frontend().wait_for_workers([sick.engine, rust.engine])
    eject(frontend, sick)
    findings = json.loads(stack.command("status", "--json").stdout)["findings"]
    assert [(found["kind"], found["workers"]) for found in findings] == [("ejected", [sick.name])]
    # The Rust sidecar stays listed.
    rust.engine.kill()
    sick.wait_for_state("serving")
    assert "last worker of its role" in stack.command("cordon", sick.name).stderr


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["last release", "rust"])
@pytest.mark.parametrize(("role", "other_leg"), [("prefill", "decode"), ("decode", "prefill")])
def test_a_sick_leg_leaves_and_returns_beside_other_kinds(stack, role, other_leg, kind):
    stack.variables |= start_etcd(stack)
    program = RUST if kind == "rust" else install_release(stack.folder)
    sick = stack.worker(role)
    others = [stack.worker(role, program, **SAME_BLOCKS), stack.worker(other_leg, program)]
    # No decode leg is passed on, so only a peer's own figures are evidence, and only ours has any.
    others += [stack.worker(role)] if role == "decode" else []
    frontend = stack.frontend().wait_for_workers([worker.engine for worker in (sick, *others)])
    eject(frontend, sick)
    sick.engine.post("reset")
    sick.wait_for_state("serving")
    frontend.wait_for_workers([sick.engine])
    assert sick.state_changes == ["serving", "ejected", "serving"]
