"""Dynamo's own limit holds back a burst that the sidecar has no descriptors for."""

import asyncio
from collections import Counter

import pytest

from benchmarks.client import ask
from tests.support.services import start_etcd
from tests.support.stack import OURS
from tests.support.tiers import exhaustive_but
from tests.support.traffic import assert_whole_answer


@pytest.mark.parametrize("plane", exhaustive_but(["tcp", "quic"], "tcp"))
def test_a_burst_past_the_descriptor_limit_gets_529_and_the_worker_keeps_its_lease(stack, plane):
    statuses = {200, 529} if plane == "tcp" else {200}
    stack.variables["DYN_RESPONSE_PLANE"] = plane
    stack.variables |= start_etcd(stack)
    worker = stack.worker(program=("prlimit", "--nofile=512:512", *OURS), step_ms=50)
    frontend = stack.frontend().wait_ready()
    body = {"model": frontend.model, "prompt": [10], "max_tokens": 40}

    async def burst():
        asking = asyncio.gather(*(ask(frontend.port, body, 60) for _ in range(700)))
        while not asking.done():
            assert await asyncio.to_thread(worker.probe, "/ready") == 200
        return Counter((reply.status, reply.answer[1]) for reply in asking.result())

    outcomes = asyncio.run(burst())
    assert set(outcomes) == {(status, "length" if status == 200 else None) for status in statuses}
    assert outcomes[200, "length"] >= 300
    assert_whole_answer(frontend.wait_ready())
    assert worker.state_changes == ["serving"]
