"""Estimates the engine's forward passes from the streams that pass through us. It has no I/O.

While requests decode, their tokens count the steps, and each sample describes the mean step since
the last one. With nothing decoding, first tokens that arrive together make one prefill step.
With speculative decoding a step makes several tokens, so the engine's messages count the steps.

Limits:

- The steps of a chunked prefill appear as one long step. If other requests are decoding, all its
  tokens count toward one sample.
- Cache hits are known only when a call ends, so on an aggregated worker they mostly count as
  prefill.
- A paused request still counts as decoding.
- A first token that a busy host delays by much of its step makes a step of its own, or merges its
  step with the next. If it misses a sample on an aggregated worker, its prompt counts toward the
  decoding steps that follow.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate
from statistics import median

from sidecar.worker.requests.request import Request

_SAME_STEP_SECS = 0.003
# On a busy host, a step's first tokens come further apart. Taken for a step of its own, a late one
# would look so fast that the planner removes needed workers. So a token belongs to the step before
# it if its own would be under this share of that step, or this many times as fast for its size.
_SAME_STEP_SHARE = 0.1
_MOST_SPEEDUP = 2


@dataclass(frozen=True)
class Step:
    """The fields are named as Dynamo's publisher takes them. A wall time of 0 means no step."""

    wall_time_secs: float = 0.0
    scheduled_num_prefill_requests: int = 0
    scheduled_sum_prefill_tokens: int = 0
    scheduled_sum_prefill_kv_tokens: int = 0
    scheduled_num_decode_requests: int = 0
    scheduled_sum_decode_kv_tokens: int = 0
    queued_num_prefill_requests: int = 0
    queued_sum_prefill_tokens: int = 0
    queued_num_decode_requests: int = 0
    queued_sum_decode_kv_tokens: int = 0


@dataclass(frozen=True)
class Capacity:
    """What one rank runs at once, as far as the engine has said."""

    requests: float = math.inf
    step_tokens: float = math.inf
    kv_tokens: float = math.inf


_UNLIMITED = Capacity()


@dataclass(frozen=True)
class _Advance:
    steps: float
    tokens: float
    seconds: float
    choices: int
    mean_kv_tokens: float


class StepEstimator:
    """For one rank."""

    def __init__(
        self, steps_per_message: int | None = None, capacity: Capacity = _UNLIMITED
    ) -> None:
        """`steps_per_message` is the stream interval of an engine with speculative decoding."""
        self.load = Step()
        # Tokens that a request gained in a step, in the last sample that had any.
        self.acceptance_length: float | None = None
        self._steps_per_message = steps_per_message
        self._capacity = capacity
        # Each call's two token counts and their time, at the last sample.
        self._marks: dict[Request, tuple[int, int, float]] = {}
        self._last_token_at = 0.0
        # A prefill step's calls and its start, while the next sample may still add to them.
        self._held: tuple[list[Request], float] | None = None

    def sample(self, open_calls: list[Request], ended: list[Request]) -> list[Step]:
        """The steps since the last sample. `load` then holds the present, without a step."""
        calls = [call for call in (*open_calls, *ended) if call.tokens]
        prefilled = [call for call in calls if call not in self._marks and not call.handoff]
        advances = [advance for call in calls if (advance := self._advance(call))]
        decoded_before = any(call in self._marks for call in calls)
        self.load = _load_of(open_calls, self._capacity)
        waiting = [] if advances else [call for call in open_calls if not call.tokens]
        steps = list(self._prefill_steps([] if decoded_before else prefilled, waiting))
        if advances:
            steps.append(self._mean_step(advances, prefilled if decoded_before else []))
            gained = sum(advance.tokens for advance in advances)
            self.acceptance_length = gained / sum(advance.steps for advance in advances)
        self._marks = {
            c: (c.tokens, c.stream.further_tokens, c.last_token_at) for c in open_calls if c.tokens
        }
        self._last_token_at = max([self._last_token_at, *(call.last_token_at for call in calls)])
        return steps

    def _advance(self, call: Request) -> _Advance | None:
        choices = call.stream.plan.choices
        tokens, further, then = self._marks.get(call, (choices, 0, call.first_token_at))
        if call.tokens <= tokens or call.last_token_at <= then:
            return None
        kv_tokens = call.stream.prompt_tokens * choices + (tokens + call.tokens - choices) / 2
        steps = gained = (call.tokens - tokens) / choices
        if self._steps_per_message:
            messages = gained - (call.stream.further_tokens - further) / choices
            steps = min(gained, max(messages, 1) * self._steps_per_message)
        return _Advance(steps, gained, call.last_token_at - then, choices, kv_tokens)

    def _mean_step(self, advances: list[_Advance], prefilled: list[Request]) -> Step:
        steps = max(advance.steps for advance in advances)
        # Only streams that ran throughout have seen every step, the slow ones included.
        whole = [advance for advance in advances if advance.steps >= steps - 1]
        return replace(
            _with_prefill(self.load, prefilled, steps),
            wall_time_secs=median(advance.seconds / advance.steps for advance in whole),
            scheduled_num_decode_requests=round(sum(a.choices * a.steps for a in advances) / steps),
            scheduled_sum_decode_kv_tokens=round(
                sum(a.mean_kv_tokens * a.steps for a in advances) / steps
            ),
        )

    def _prefill_steps(self, prefilled: list[Request], waiting: list[Request]) -> Iterator[Step]:
        """The newest step is held for one sample if a `waiting` call may have been in it."""
        idle = replace(self.load, scheduled_num_decode_requests=0, scheduled_sum_decode_kv_tokens=0)
        held, free_at = self._held or ([], self._last_token_at)
        self._held = None
        groups = _arriving_together([*held, *prefilled], free_at)
        for group in groups:
            began = max(free_at, *(call.sent_at for call in group))
            free_at = group[0].first_token_at
            is_newest = group is groups[-1] and group[0] not in held
            if is_newest and any(call.sent_at <= began + _SAME_STEP_SECS for call in waiting):
                self._held = (group, began)
            elif free_at > began:
                yield replace(_with_prefill(idle, group, 1), wall_time_secs=free_at - began)


def _arriving_together(calls: Iterable[Request], free_at: float) -> list[list[Request]]:
    groups: list[list[Request]] = []
    began = free_at
    for call in sorted(calls, key=lambda call: call.first_token_at):
        if not groups or not _is_part_of(groups[-1], began, call):
            began = max(free_at, call.sent_at)
            free_at = call.first_token_at
            groups.append([])
        groups[-1].append(call)
    return groups


def _is_part_of(step: list[Request], began: float, call: Request) -> bool:
    if call.first_token_at - step[-1].first_token_at <= _SAME_STEP_SECS:
        return True
    if call.sent_at > began + _SAME_STEP_SECS:
        return False
    ended = step[0].first_token_at
    size = min(1, _computed_tokens([call]) / max(1, _computed_tokens(step)))
    share = max(_SAME_STEP_SHARE, size / _MOST_SPEEDUP)
    return call.first_token_at - ended <= share * (ended - began)


def _computed_tokens(calls: list[Request]) -> int:
    return sum(call.stream.prompt_tokens - call.stream.cached_tokens for call in calls)


def _with_prefill(step: Step, calls: list[Request], steps: float) -> Step:
    cached = sum(call.stream.cached_tokens for call in calls)
    return replace(
        step,
        scheduled_num_prefill_requests=max(round(len(calls) / steps), min(len(calls), 1)),
        scheduled_sum_prefill_tokens=round(_computed_tokens(calls) / steps),
        scheduled_sum_prefill_kv_tokens=round(cached / steps),
    )


def _load_of(open_calls: list[Request], capacity: Capacity) -> Step:
    decoding = [call for call in open_calls if call.tokens]
    waiting = [call for call in open_calls if not call.tokens]
    prompts = [call.stream.prompt_tokens for call in waiting if not call.handoff]
    transfers = [call.stream.prompt_tokens for call in waiting if call.handoff]
    sequences = sum(call.stream.plan.choices for call in decoding)
    kv_tokens = sum(c.stream.prompt_tokens * c.stream.plan.choices + c.tokens for c in decoding)
    room = Capacity(
        capacity.requests - sequences,
        capacity.step_tokens - sequences,
        capacity.kv_tokens - kv_tokens,
    )
    running = _count_running(prompts, room)
    return Step(
        scheduled_num_prefill_requests=running,
        scheduled_sum_prefill_tokens=sum(prompts[:running]),
        scheduled_num_decode_requests=sequences,
        scheduled_sum_decode_kv_tokens=kv_tokens,
        queued_num_prefill_requests=len(prompts) - running,
        queued_sum_prefill_tokens=sum(prompts[running:]),
        queued_num_decode_requests=len(transfers),
        queued_sum_decode_kv_tokens=sum(transfers),
    )


def _count_running(prompts: list[int], room: Capacity) -> int:
    """The engine does not say which prompts it has begun. It takes them in order while they fit,
    and one that is longer than a step runs alone, in chunks."""
    for count, total in enumerate(accumulate(prompts)):
        if count >= room.requests or total > room.kv_tokens or (count and total > room.step_tokens):
            return count
    return len(prompts)
