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


def tick(keepalive, has_calls, has_new_data=False):
    if (action := keepalive.tick(has_calls=has_calls, has_new_data=has_new_data)) is Action.PING:
        keepalive.pinged()
    return action


def actions_within(secs, keepalive, has_calls):
    ticks = range(int(secs / TICK_SECS))
    return list(filter(None, (tick(keepalive, has_calls) for _ in ticks)))


@given(st.lists(st.tuples(st.booleans(), st.booleans(), st.integers(1, 30)), max_size=20))
def test_pings_without_data_are_rare_and_silence_is_always_found_within_30_seconds(phases):
    keepalive, now, pings = Keepalive(PING_TIMEOUT_SECS), 0, []
    for talking, has_calls, ticks in phases:
        for _ in range(ticks):
            now += TICK_SECS
            keepalive.received |= talking
            pings = [] if talking else pings
            action = tick(keepalive, has_calls, has_new_data=not pings)
            assert action in (None, Action.PING)
            if action:
                assert not pings or now - pings[-1] > PERMITTED_SECS
                pings.append(now)
                keepalive.received = True
    actions = actions_within(30, keepalive, False)
    assert actions[:3] == [Action.PING, Action.RETIRE, Action.CLOSE]


def test_a_connection_with_calls_takes_no_new_ones_after_four_seconds():
    keepalive = Keepalive(PING_TIMEOUT_SECS)
    assert actions_within(4 - TICK_SECS, keepalive, True) == [Action.PING]
    assert tick(keepalive, True) is Action.RETIRE


async def test_a_silence_soon_after_a_ping_is_found_as_quickly(clock):
    async def pause_and_then_fall_silent(peer, stream_id):
        await asyncio.sleep(3)
        peer.reply(stream_id, b"token")
        peer.write()
        peer.write = lambda *_: None

    def answer(peer, stream_id):
        if peer is peers[0]:
            tasks.append(asyncio.create_task(pause_and_then_fall_silent(peer, stream_id)))
        else:
            peer.reply(stream_id)
            peer.finish(stream_id)

    tasks = []
    async with scripted_server(answer) as (address, peers):
        pool = Pool.to(grpc_endpoint(address), "builtin", 1, 30)
        Heard(pool)
        await asyncio.sleep(3 + 4 + 2 * TICK_SECS)
        assert await Heard(pool).status == "OK"
        await pool.close()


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
            ping_timeout_secs - 3.5, abs=0.6
        )
        assert await first.status == "UNAVAILABLE"
        await pool.close()
