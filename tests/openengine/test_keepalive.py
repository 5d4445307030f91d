import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sidecar.openengine import PING_TIMEOUT_SECS
from sidecar.openengine.http2.link import TICK_SECS, Action, Keepalive
from sidecar.openengine.pool import Pool
from sidecar.worker.config.values import grpc_endpoint
from tests.support.calls import Heard
from tests.support.waiting import seconds_until
from tests.support.wire import scripted_server

# The engine's grpc.http2.min_ping_interval_without_data_ms.
PERMITTED_SECS = 10


def tick(keepalive, has_calls):
    if (action := keepalive.tick(has_calls=has_calls)) is Action.PING:
        keepalive.pinged()
    return action


@given(st.lists(st.tuples(st.booleans(), st.booleans(), st.integers(1, 15)), max_size=20))
def test_pings_are_rare_and_silence_is_always_found_within_30_seconds(phases):
    keepalive, now, pings = Keepalive(PING_TIMEOUT_SECS), 0, []
    for talking, has_calls, ticks in phases:
        for _ in range(ticks):
            now += TICK_SECS
            keepalive.received |= talking
            action = tick(keepalive, has_calls)
            assert action in (None, Action.PING)
            if action:
                assert not pings or now - pings[-1] > PERMITTED_SECS
                pings.append(now)
                keepalive.received = True
    actions = [tick(keepalive, False) for _ in range(30 // TICK_SECS)]
    assert list(filter(None, actions))[:3] == [Action.PING, Action.RETIRE, Action.CLOSE]


def test_a_connection_with_calls_takes_no_new_ones_after_four_seconds():
    keepalive = Keepalive(PING_TIMEOUT_SECS)
    actions = [tick(keepalive, True) for _ in range(4)]
    assert actions == [None, Action.PING, None, Action.RETIRE]


@pytest.mark.parametrize("ping_timeout_secs", [10, 60])
async def test_new_calls_avoid_a_silent_connection_and_open_ones_last_until_its_timeout(
    clock, ping_timeout_secs
):
    def answer_on_later_connections(peer, stream_id):
        peer.reply(stream_id, b"token")
        if peer is peers[0]:
            peer.write()
            peer.write = lambda *_: None
        else:
            peer.finish(stream_id)

    async with scripted_server(answer_on_later_connections) as (address, peers):
        pool = Pool.to(grpc_endpoint(address), "builtin", 1, 30, ping_timeout_secs)
        first = Heard(pool)
        await asyncio.sleep(6)
        assert (await Heard(pool).status, first.ended.done()) == ("OK", False)
        assert await seconds_until(first.ended.done) == pytest.approx(
            ping_timeout_secs - 3, abs=1.1
        )
        assert await first.status == "UNAVAILABLE"
        await pool.close()
