"""The state machine, on a clock of the test's own."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sidecar.lifecycle.health import Check, EngineHealth, Health, State, Timeouts


def healthy_engine(progress_secs=60):
    engine = EngineHealth(Timeouts(10, progress_secs, 1000))
    engine.answered()
    engine.progressed()
    return engine


def test_an_engine_must_make_a_token_before_it_is_healthy():
    engine = EngineHealth(Timeouts(10, 60, 1000))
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
