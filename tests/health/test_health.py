"""The state machine, on a clock of the test's own."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sidecar.worker.health.discovery_monitor import Listing
from sidecar.worker.health.states import Check, EngineHealth, Health, State


def healthy_engine(progress_secs=60):
    engine = EngineHealth(10, progress_secs, 1000)
    engine.answered()
    engine.progressed()
    return engine


def test_an_engine_must_make_a_token_before_it_is_healthy():
    engine = EngineHealth(10, 60, 1000)
    engine.answered()
    assert "first token" in engine.unhealthy_reason
    assert engine.wants_test_token
    engine.progressed()
    assert (engine.unhealthy_reason, engine.wants_test_token) == (None, False)


@pytest.mark.parametrize(("event", "stuck"), [("absent", 0), ("answered", 10)])
def test_a_bad_reply_counts_at_once_and_streams_get_time_to_finish(event, stuck):
    engine = healthy_engine()
    getattr(engine, event)("why")
    assert engine.unhealthy_reason == "why"
    engine.elapsed(9)
    assert not engine.streams_are_lost
    engine.elapsed(1)
    assert (engine.streams_are_lost, engine.stuck_secs) == (True, stuck)


def test_silence_is_a_freeze_only_without_tokens():
    engine = healthy_engine()
    engine.asked()
    for _ in range(100):
        engine.elapsed(9.5)
        engine.progressed()
    engine.elapsed(9.5)
    engine.asked()
    assert engine.unhealthy_reason is None
    engine.elapsed(0.5)
    assert "has not answered for 10 s" in engine.unhealthy_reason
    assert engine.streams_are_lost


@pytest.mark.parametrize(("prompt", "bound"), [(0, 60), (100_000, 160)])
def test_a_wedge_is_called_after_the_time_that_the_longest_prefill_may_take(prompt, bound):
    engine = healthy_engine()
    engine.elapsed(10, prompt)
    assert engine.wants_test_token
    engine.elapsed(bound - 11)
    engine.answered()
    assert engine.unhealthy_reason is None
    engine.elapsed(1)
    assert f"no token for {bound} s" in engine.unhealthy_reason
    assert engine.streams_are_lost
    engine.progressed()
    engine.elapsed(1)
    assert (engine.unhealthy_reason, engine.stuck_secs) == (None, 0)


def test_the_progress_check_can_be_turned_off():
    engine = healthy_engine(progress_secs=0)
    engine.elapsed(10**6)
    assert (engine.unhealthy_reason, engine.wants_test_token) == (None, False)


def test_a_long_absence_is_not_held_against_the_next_engine():
    engine = healthy_engine()
    engine.absent("gone")
    engine.elapsed(10**6)
    engine.answered()
    engine.elapsed(1)
    assert (engine.stuck_secs, engine.streams_are_lost) == (0, False)


def serving(changes):
    health = Health(healthy_engine(), lambda changed, *_: changes.append(changed.state))
    for check in Check:
        health.report(check, None)
    assert health.state is State.SERVING
    return health


def test_an_engine_that_returns_must_be_registered_again():
    health = serving([])
    health.report(Check.ENGINE, "gone")
    health.report(Check.ENGINE, None)
    assert (health.state, "registering" in health.reason) == (State.WITHDRAWN, True)
    health.report(Check.REGISTRATION, None)
    assert health.state is State.SERVING


reports = st.tuples(st.sampled_from([*Check, "drain"]), st.sampled_from([None, None, "why"]))


@given(st.lists(reports, max_size=30))
def test_it_never_serves_with_a_problem_and_tells_each_change(history):
    changes = []
    health = serving(changes)
    failing = {}
    for check, problem in history:
        before = health.state
        if check == "drain":
            health.drain("told to")
        else:
            health.report(check, problem)
            failing[check] = problem
        assert changes[-1] is health.state
        assert before is not State.DRAINING or health.state is State.DRAINING
        assert health.state is not State.SERVING or not any(failing.values())


def test_a_shed_call_is_only_no_answer():
    engine = healthy_engine()
    engine.asked()
    for _ in range(9):
        engine.call_failed("shed")
        engine.elapsed(1)
    assert engine.unhealthy_reason is None
    engine.elapsed(1)
    engine.call_failed("shed")
    assert ("has not answered" in engine.unhealthy_reason, engine.stuck_secs) == (True, 1)


@pytest.mark.parametrize(
    ("tokens", "connected", "reason"),
    [(False, True, "why"), (False, False, "why"), (True, True, None), (True, False, "why")],
)
def test_unavailable_must_be_repeated_and_tokens_excuse_all_but_a_closed_port(
    tokens, connected, reason
):
    engine = healthy_engine()
    for _ in range(3):
        assert engine.unhealthy_reason is None
        if tokens:
            engine.progressed()
        engine.unavailable("why", connected=connected)
    assert engine.unhealthy_reason == reason


def test_a_new_reason_is_told_once_and_an_ordinary_start_not_at_all():
    changes = []
    health = Health(healthy_engine(), lambda changed, how: changes.append((changed.reason, how)))
    for check in (Check.START_UP, Check.ENGINE):
        health.report(check, "under way")
        health.report(check, None)
    for _ in range(2):
        health.report(Check.REGISTRATION, "a conflict")
    assert changes == [("a conflict", False)]


def seconds_until_it_flips(listing):
    was_missing = listing.missing
    for seconds in range(1, 200):
        listing.elapsed(1, listed=False)
        if listing.missing != was_missing:
            return seconds
    return None


def test_an_unlisted_worker_stays_unready_until_it_is_listed():
    listing = Listing(needs_readiness=False)
    assert [seconds_until_it_flips(listing) for _ in range(2)] == [3, None]
    listing.elapsed(1, listed=True)
    assert not listing.missing


def test_an_unlisted_pod_is_ready_on_trust_ever_more_rarely():
    listing = Listing(needs_readiness=True)
    flips = [seconds_until_it_flips(listing) for _ in range(12)]
    assert flips == [20, 5, 20, 10, 20, 20, 20, 40, 20, 60, 20, 60]
    listing.elapsed(1, listed=True)
    assert [seconds_until_it_flips(listing) for _ in range(2)] == [3, 5]
