"""Samples the worker's gauges on the event loop, since a scrape runs on another thread."""

import asyncio
import time

from sidecar.lifecycle.state import Lifecycle, State
from sidecar.openengine.pool import Pool
from sidecar.telemetry.metrics import Metrics
from sidecar.worker.handler import Handler

_SAMPLE_SECS = 0.25


async def report_vitals(metrics: Metrics, machine: Lifecycle, handler: Handler, pool: Pool) -> None:
    states = {state: metrics.state.labels(state.value) for state in State}
    while True:
        for state, gauge in states.items():
            gauge.set(state is machine.state)
        metrics.open_requests.set(handler.open_requests)
        metrics.pool_calls.set(sum(pool.loads))
        metrics.pool_busiest.set(max(pool.loads))
        due = time.monotonic() + _SAMPLE_SECS
        await asyncio.sleep(_SAMPLE_SECS)
        metrics.loop_lag.observe(max(0.0, time.monotonic() - due))
