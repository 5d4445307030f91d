import pytest

from sidecar.worker.telemetry.steps import Capacity, Step, StepEstimator
from sidecar.worker.translate.plan import Plan
from sidecar.worker.translate.stream import AnswerStream


class Call:
    """What the estimator reads of a request."""

    def __init__(self, prompt, sent=0.0, first=0.0, choices=1, cached_tokens=0, is_decode=False):
        self.stream = AnswerStream(Plan("id", prompt, 999, choices=choices))
        self.stream.cached_tokens = cached_tokens
        self.tokens = choices if first else 0
        self.sent_at, self.first_token_at, self.last_token_at = sent, first, first
        self.handoff = is_decode


def advance(call, tokens, at):
    call.tokens, call.last_token_at = call.tokens + tokens, at


def test_first_tokens_that_arrive_together_are_one_prefill_step():
    ended = [Call(100, 1.0, 1.5), Call(300, 1.0, 1.501, cached_tokens=64), Call(50, 1.1, 1.7)]
    waiting = [Call(500, 1.6), Call(70, 1.6), Call(9, 1.6, is_decode=True)]
    first, second = StepEstimator(None, Capacity(step_tokens=512)).sample(waiting, ended)
    assert first == Step(0.5, 2, 336, 64, 0, 0, 1, 70, 1, 9)
    # It queued behind the first step, which is not part of its own.
    assert (second.wall_time_secs, second.scheduled_sum_prefill_tokens) == (pytest.approx(0.2), 50)


@pytest.mark.parametrize(
    ("sent", "first", "expected"),
    [
        (1.0, 1.425, [(0.4, 1800)]),
        (1.0, 1.55, [(0.4, 1800)]),
        (1.0, 1.7, [(0.4, 900), (0.3, 900)]),
        # It came after the first step had begun, so it has had one of its own.
        (1.3, 1.425, [(0.4, 900), (0.025, 900)]),
    ],
)
def test_a_first_token_that_is_a_little_late_makes_no_step_of_its_own(sent, first, expected):
    steps = StepEstimator().sample([], [Call(900, 1.0, 1.4), Call(900, sent, first)])
    assert [(round(s.wall_time_secs, 3), s.scheduled_sum_prefill_tokens) for s in steps] == expected


@pytest.mark.parametrize(
    ("first", "expected"), [(1.425, [(0.4, 990)]), (1.46, [(0.4, 900), (0.06, 90)])]
)
def test_a_short_prompt_can_have_a_short_step_of_its_own(first, expected):
    steps = StepEstimator().sample([], [Call(900, 1.0, 1.4), Call(90, 1.0, first)])
    assert [(round(s.wall_time_secs, 3), s.scheduled_sum_prefill_tokens) for s in steps] == expected


@pytest.mark.parametrize(
    ("first", "expected"), [(1.425, [(0.4, 1800)]), (0, [(0.4, 900)])], ids=["late", "queued"]
)
def test_a_step_waits_one_sample_for_a_prompt_that_may_have_been_in_it(first, expected):
    estimator, other = StepEstimator(), Call(900, 1.0)
    assert estimator.sample([other], [Call(900, 1.0, 1.4)]) == []
    calls = ([], [Call(900, 1.0, first)]) if first else ([other], [])
    steps = estimator.sample(*calls)
    assert [(round(s.wall_time_secs, 3), s.scheduled_sum_prefill_tokens) for s in steps] == expected
    assert estimator.sample(calls[0], []) == []


def test_a_step_that_waited_is_reported_before_the_decoding_that_follows():
    estimator, call, other = StepEstimator(), Call(900, 1.0, 1.4), Call(900, 1.0)
    estimator.sample([call, other], [])
    advance(call, 2, 1.44)
    steps = estimator.sample([call, other], [])
    assert [round(step.wall_time_secs, 3) for step in steps] == [0.4, 0.02]
    assert [step.scheduled_sum_prefill_tokens for step in steps] == [900, 0]


def test_a_prefill_among_decodes_is_spread_over_the_steps_of_its_sample():
    estimator, pair = StepEstimator(), Call(100, 0.5, 1.0, choices=2)
    estimator.sample([pair], [])
    advance(pair, 8, at=1.2)
    (step,) = estimator.sample([pair, Call(400, 1.1, 1.2)], [])
    assert step == Step(pytest.approx(0.05), 1, 100, 0, 2, 205)


def test_a_decode_leg_is_no_prefill_and_a_slow_step_gives_no_sample():
    estimator, leg = StepEstimator(), Call(100, 0.5, 1.0, is_decode=True)
    assert estimator.sample([leg], []) == estimator.sample([leg], []) == []
    assert estimator.load == Step(0, 0, 0, 0, 1, 101)
    advance(leg, 1, at=1.7)
    assert estimator.sample([], [leg]) == [Step(pytest.approx(0.7), 0, 0, 0, 1, 101)]
    assert estimator.load == Step()


@pytest.mark.parametrize(("interval", "steps"), [(None, 12), (1, 3), (2, 6), (20, 12)])
def test_with_speculation_the_messages_count_the_steps(interval, steps):
    estimator, stream = StepEstimator(interval), Call(100, 0.5, 1.0)
    estimator.sample([stream], [])
    advance(stream, 12, at=1.6)
    stream.stream.further_tokens = 9
    (step,) = estimator.sample([stream], [])
    assert step.wall_time_secs == pytest.approx(0.6 / steps)
    assert estimator.acceptance_length == 12 / steps


@pytest.mark.parametrize(
    ("capacity", "running", "queued"),
    [
        (Capacity(), 1000, 0),
        (Capacity(step_tokens=1001), 1000, 0),
        (Capacity(step_tokens=1000), 900, 100),
        (Capacity(step_tokens=64), 600, 400),
        (Capacity(requests=2), 600, 400),
        (Capacity(requests=1), 0, 1000),
        (Capacity(kv_tokens=1001), 900, 100),
        (Capacity(kv_tokens=700), 0, 1000),
    ],
)
def test_prompts_run_in_order_while_they_fit_and_the_rest_are_queued(capacity, running, queued):
    estimator = StepEstimator(None, capacity)
    estimator.sample([Call(100, first=1.0), Call(600), Call(300), Call(100)], [])
    load = estimator.load
    assert (load.scheduled_sum_prefill_tokens, load.queued_sum_prefill_tokens) == (running, queued)
