import pytest

from sidecar.fake_engine import Fault
from sidecar.lifecycle.health import Check, State
from tests.support.waiting import eventually


@pytest.fixture
async def parts(build):
    parts = await build()
    parts.start_monitors()
    await eventually(lambda: parts.health.state is State.SERVING)
    return parts


@pytest.mark.parametrize(("code", "times"), [("CANCELLED", 5), ("UNAVAILABLE", 2)])
async def test_a_few_failed_calls_withdraw_nobody(parts, code, times):
    for _ in range(2):
        parts.engine.inject(Fault("health_status", code=code, times=times))
        await eventually(lambda: not parts.engine.control.health_faults)
        await eventually(lambda: not parts.health.engine._unavailable_replies)
    assert (parts.states, parts.inflight.refusal) == ([State.SERVING], None)


async def test_an_engine_that_has_gone_is_withdrawn_and_requests_are_refused(parts):
    await parts.engine.stop()
    await eventually(lambda: not parts.registration.listed)
    assert parts.health.state is State.WITHDRAWN
    assert "cannot be reached" in str(parts.inflight.refusal)
    assert "--grpc-endpoint" in parts.health.reason


async def test_an_engine_that_was_replaced_unseen_gets_a_new_handshake(parts):
    parts.engine.scheduler.instance_id = "another"
    await eventually(lambda: parts.registration.settings.engine.server.instance_id == "another")
    await eventually(lambda: parts.health.state is State.SERVING)
    assert State.WITHDRAWN in parts.states


async def test_without_a_request_plane_the_instance_leaves_and_open_streams_stay(parts):
    parts.health.report(Check.REQUEST_PLANE, "no NATS")
    await eventually(lambda: not parts.registration.listed)
    assert parts.inflight.refusal is None
    parts.health.report(Check.REQUEST_PLANE, None)
    await eventually(lambda: parts.health.state is State.SERVING)
    assert parts.registration.listed


async def test_a_lost_registration_asks_for_one_restart(parts, discovery):
    for entry in discovery.glob("*/dynamo*"):
        entry.unlink()
    await eventually(parts.tasks[1].done)
    assert ["has dropped this worker" in cause for cause in parts.restarts] == [True]
