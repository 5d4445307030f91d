"""The KV load that the frontend's busy threshold is given."""

import asyncio
from unittest.mock import AsyncMock

import pytest

from tests.support.waiting import seconds_until

USAGE = "dynamo_component_gpu_cache_usage_percent"


async def test_every_rank_gets_a_sample_and_an_unknown_load_gets_none(sim):
    silent, telling = await sim.worker(dp_size=4), await sim.worker(dp_size=4, load_metrics=True)
    await asyncio.sleep(10)
    assert sim.dynamo.used_blocks == {(telling.id, rank): 0 for rank in range(4)}
    assert (silent.metric(USAGE), silent.metric("sidecar_load_age_seconds")) == (None, None)


async def test_after_five_seconds_a_stale_load_gives_way_to_our_own_count(sim):
    def published():
        return sim.dynamo.used_blocks[worker.id, 0]

    worker = await sim.worker(load_metrics=True, kv_blocks=100)
    worker.engine.inject("stall", after_tokens=1)
    # The fake engine reserves a request's blocks at once. The card counts in blocks of 16 tokens.
    sim.ask([10] * 40, tokens=2520)
    await asyncio.sleep(1)
    assert (published(), worker.metric(USAGE, dp_rank="0")) == (160, pytest.approx(0.8))
    worker.engine.control.load_is_stale = True
    assert 5 <= await seconds_until(lambda: published() == 3) < 8
    assert (worker.metric(USAGE), worker.metric("sidecar_load_age_seconds") > 5) == (None, True)
    worker.engine.control.load_is_stale = False
    assert await seconds_until(lambda: published() == 160) < 2.5


@pytest.mark.parametrize("switch", ["publish_metrics", "fpm_trace"])
async def test_a_switch_for_metrics_does_not_make_kv_events_required(sim, monkeypatch, switch):
    monkeypatch.setattr("sidecar.worker.telemetry.Reporters.start", AsyncMock())
    worker = await sim.worker(sidecar={switch: True})
    assert worker.card["runtime_config"]["kv_event_publishing_enabled"] is False
