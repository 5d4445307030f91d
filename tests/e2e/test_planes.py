"""The same worker on Dynamo's other discovery and transport planes."""

import pytest

from tests.support.services import start_etcd, start_nats
from tests.support.traffic import assert_whole_answer, open_streams


def nats_for_requests_too(stack):
    return {**start_nats(stack), "DYN_REQUEST_PLANE": "nats"}


@pytest.mark.parametrize("service", [start_etcd, nats_for_requests_too])
def test_serve_withdraw_rejoin_and_drain(stack, service):
    stack.variables.update(service(stack))
    victim, other = (stack.worker(step_ms=10) for _ in range(2))
    engines = [victim.engine, other.engine]
    frontend = stack.frontend(migration_limit=1).wait_for_workers(engines)
    with open_streams(frontend, engines, tokens=100):
        victim.engine.kill()
    victim.wait_for_state("withdrawn")
    assert_whole_answer(frontend)
    victim.engine.start()
    frontend.wait_for_workers(engines)
    with open_streams(frontend, engines, tokens=150):
        victim.sidecar.signal()
    assert (victim.sidecar.exit_code(), victim.engine.calls[-1]["outcome"]) == (0, "finished")
    assert_whole_answer(frontend)
