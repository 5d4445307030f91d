import asyncio

import pytest

from sidecar.dynamo_io.errors import LeaseLost
from sidecar.membership.registration import CardConflict
from tests.support.waiting import eventually


def entries(discovery):
    """How many cards and instances there are."""
    return tuple(len(list(discovery.glob(f"{kind}/dynamo*"))) for kind in ("mdc", "instances"))


async def test_a_withdrawn_worker_keeps_its_card_and_a_departing_one_nothing(build, discovery):
    parts = await build()
    registration = parts.registration
    await registration.register(parts.settings)
    assert (entries(discovery), registration.listed) == ((1, 1), True)
    await registration.remove_instance()
    assert entries(discovery) == (1, 0)
    await eventually(lambda: not registration.listed)
    await registration.verify()
    await registration.register(parts.settings)
    assert entries(discovery) == (1, 1)
    await registration.remove_card()
    await registration.remove_instance()
    assert entries(discovery) == (0, 0)
    await registration.verify()


async def test_of_two_that_register_at_once_exactly_one_stays(build, discovery):
    workers = [await build(max_seq_len=length) for length in (4096, 8192)]
    attempts = (parts.registration.register(parts.settings) for parts in workers)
    outcomes = await asyncio.gather(*attempts, return_exceptions=True)
    assert sorted(type(outcome).__name__ for outcome in outcomes) == ["CardConflict", "NoneType"]
    assert entries(discovery) == (1, 1)


async def test_a_worker_that_has_yielded_joins_a_peer_with_its_own_card_at_once(build):
    old, waiting, new = [await build(max_seq_len=length) for length in (4096, 8192, 8192)]
    await old.registration.register(old.settings)
    waiting.start_monitors()
    await eventually(lambda: waiting.registration.in_conflict)
    await old.registration.remove_instance()
    await old.registration.remove_card()
    await eventually(lambda: "takes over only after 60 s" in waiting.health.reason)
    await new.registration.register(new.settings)
    await eventually(lambda: waiting.registration.listed)


async def test_a_conflict_ends_a_while_after_the_peers_card(build, monkeypatch):
    monkeypatch.setattr("sidecar.membership.registration.RESTART_SECS", -29.5)
    first, second = [await build(max_seq_len=length) for length in (4096, 8192)]
    await first.registration.register(first.settings)
    # The frontend holds on to the card of a worker that is only withdrawn.
    await first.registration.remove_instance()
    second.start_monitors()
    await eventually(lambda: "8192 here and 4096 there" in second.health.reason)
    await first.registration.remove_card()
    await eventually(lambda: second.registration.listed)
    with pytest.raises(CardConflict, match="4096 here and 8192 there"):
        await first.registration.register(first.settings)


async def test_a_card_that_has_gone_is_a_lost_registration(build, discovery):
    parts = await build()
    await parts.registration.register(parts.settings)
    (card,) = discovery.glob("mdc/dynamo*")
    card.unlink()
    with pytest.raises(LeaseLost):
        await parts.registration.verify()
