"""The state machine, on a clock of the test's own."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sidecar.lifecycle.state import Lifecycle, Patience, State


def serving(changes=None, progress_secs=60):
    log = [] if changes is None else changes
    machine = Lifecycle(Patience(10, progress_secs, 1000), lambda *change: log.append(change))
    machine.answered()
    machine.progressed()
    machine.joined()
    return machine


def test_an_engine_must_make_a_token_before_the_worker_joins():
    machine = Lifecycle(Patience(10, 60, 1000), print)
    machine.answered()
    assert (machine.can_join, machine.wants_test_token) == (False, True)
    machine.progressed()
    assert (machine.can_join, machine.wants_test_token) == (True, False)


@pytest.mark.parametrize(("event", "stuck"), [("absent", 0), ("answered", 10)])
def test_a_bad_reply_withdraws_at_once_and_streams_get_time_to_finish(event, stuck):
    changes = []
    machine = serving(changes)
    getattr(machine, event)("why")
    machine.elapsed(9)
    assert (changes[1:], machine.streams_are_lost) == ([(State.WITHDRAWN, "why")], False)
    machine.elapsed(1)
    assert (machine.streams_are_lost, machine.stuck_secs, len(changes)) == (True, stuck, 2)


def test_silence_is_a_freeze_only_without_tokens():
    machine = serving()
    machine.asked()
    for _ in range(100):
        machine.elapsed(9.5)
        machine.progressed()
    machine.elapsed(9.5)
    machine.asked()
    assert machine.state is State.SERVING
    machine.elapsed(0.5)
    assert (machine.state, machine.streams_are_lost) == (State.WITHDRAWN, True)


@pytest.mark.parametrize(("prompt", "bound"), [(0, 60), (100_000, 160)])
def test_a_wedge_is_called_after_the_time_that_the_longest_prefill_may_take(prompt, bound):
    machine = serving()
    machine.elapsed(10, prompt)
    assert machine.wants_test_token
    machine.elapsed(bound - 11)
    machine.answered()
    assert machine.state is State.SERVING
    machine.elapsed(1)
    assert (machine.state, machine.streams_are_lost) == (State.WITHDRAWN, True)
    machine.progressed()
    machine.elapsed(1)
    assert (machine.can_join, machine.stuck_secs) == (True, 0)


def test_the_progress_check_can_be_turned_off():
    machine = serving(progress_secs=0)
    machine.elapsed(10**6)
    assert (machine.state, machine.wants_test_token) == (State.SERVING, False)


def test_a_long_absence_is_not_held_against_the_next_engine():
    machine = serving()
    machine.absent("gone")
    machine.elapsed(10**6)
    machine.answered()
    machine.elapsed(1)
    assert (machine.stuck_secs, machine.streams_are_lost) == (0, False)


events = st.sampled_from(
    [
        *((name,) for name in ("asked", "answered", "progressed", "joined")),
        *((name, "why") for name in ("answered", "absent", "drain")),
        *(("elapsed", seconds) for seconds in (6, 40)),
    ]
)


@given(st.lists(events, max_size=30))
def test_it_never_serves_with_a_problem_and_tells_each_change_once(history):
    changes = []
    machine = serving(changes)
    for name, *arguments in history:
        before, told = machine.state, len(changes)
        getattr(machine, name)(*arguments)
        assert len(changes) - told == (machine.state is not before)
        assert before is not State.DRAINING or machine.state is State.DRAINING
        if machine.state is State.SERVING:
            assert (machine.problem, machine.streams_are_lost) == (None, False)
