import asyncio

import pytest

from sidecar.worker.requests import failures as module
from sidecar.worker.requests.failures import Failures


def end(failures, prompt, *, failed):
    holder = object()
    failures.copy(holder, {"token_ids": prompt})
    failures.note(holder, failed=failed, tokens=3)
    failures.forget(holder)


async def suspect_of(failures):
    waiting = asyncio.ensure_future(failures.until_suspicious())
    await asyncio.sleep(0)
    return None if waiting.cancel() else waiting.result()


@pytest.mark.parametrize(("between", "is_due"), [(0, True), (20, True), (30, False)])
async def test_five_failures_in_a_hundred_requests_call_for_a_trial(between, is_due):
    failures = Failures(keeps_copies=True)
    for number in range(8):
        end(failures, [number], failed=True)
        for _ in range(between):
            end(failures, [99], failed=False)
    expected = module.FailedRequest({"token_ids": [7]}, 3) if is_due else None
    assert await suspect_of(failures) == expected


async def test_copies_are_made_only_after_a_failure_and_within_their_bounds(monkeypatch):
    monkeypatch.setattr(module, "MAX_COPY_BYTES", 200)
    monkeypatch.setattr(module, "MAX_BYTES_IN_COPIES", 1000)
    failures = Failures(keeps_copies=True)
    failures.copy("healthy", {"token_ids": [1]})
    for _ in range(9):
        end(failures, [1] * 300, failed=True)
    assert (failures.copies, await suspect_of(failures)) == ({}, None)
    for holder in range(100):
        failures.copy(holder, {"token_ids": [1] * 100})
    assert 1000 <= sum(map(len, failures.copies.values())) <= 1200
