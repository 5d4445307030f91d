"""Waiting on conditions."""

import asyncio
import time


def wait_until(condition, what="the condition", timeout=30):
    start = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - start
        assert waited < timeout, f"timed out waiting for {what}"
        # Most conditions are HTTP requests, which take CPU from what they wait for.
        time.sleep(min(0.02 + waited / 20, 0.1))
    return result


async def eventually(condition, what="the condition", timeout=15):
    start = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - start
        assert waited < timeout, f"timed out waiting for {what}"
        await asyncio.sleep(min(0.005 + waited / 50, 0.1))
    return result


async def seconds_until(condition, within=600):
    """For tests on the virtual clock, where a duration is exact."""
    start = time.monotonic()
    await eventually(condition, timeout=within)
    return time.monotonic() - start
