"""Prompts of our own, and what an engine's answers to them show. It has no I/O.

The prompts are made of token ids, so that they suit every model and need no tokenizer. Any language
model goes on with a sequence that it has seen repeated, so that answer is nearly certain. The
answers to the other prompts are open, and their logprobs show smaller changes.

`benchmarks/answers.py` measures the distances from which the limits below were set.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from sidecar.worker.membership.report import Answer

ANSWER_TOKENS = 4
CANDIDATES = 10
LONG = "long copy"
# The same prompt again, which the engine then finds in its cache.
CACHED = "cached copy"
# A distance above this is worth an operator's look.
NOTABLE_DISTANCE = 0.25
# No engine process drifts this far from its own answers while it is well.
GROSS_DISTANCE = 1.5
# For a single answer. An answer that is this far off is 20 times less likely.
_GROSS_GAP = 3
# Where there are no logprobs to compare, and one answer is plainly wrong.
_UNKNOWN_GAP = 10
_OPEN_PROMPTS = 4
# Rarer tokens may be untrained, and the first ids are often reserved.
_HIGHEST_ID = 10_000
# A prime, so that no token comes twice before all have come.
_STRIDE = 104_729

Answers = Mapping[str, Answer]


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    # What a model that copies writes next. It is empty if the answer is open.
    copy: Sequence[int] = ()

    def is_copied_by(self, tokens: Sequence[int]) -> bool | None:
        """A model that slips once still finds its way back."""
        return 2 * len(set(tokens) & set(self.copy)) >= ANSWER_TOKENS if self.copy else None


def own_prompts(
    vocabulary_size: int | None, bos_id: int | None, seed: int = 0
) -> dict[str, Prompt]:
    """The same for every worker of a model."""
    end = min(vocabulary_size or _HIGHEST_ID, _HIGHEST_ID)
    pool = range(end // 5, end)
    tokens = (pool[place * _STRIDE % len(pool)] for place in range(seed * 1000, 2**31))
    start = [] if bos_id is None else [bos_id]

    def take(count: int) -> list[int]:
        return [next(tokens) for _ in range(count)]

    def repeated(sequence: list[int], length: int) -> Prompt:
        endless = sequence * (length // len(sequence) + 2)
        return Prompt(start + endless[:length], endless[length : length + 2 * ANSWER_TOKENS])

    prompts = {"short copy": repeated(take(10), 34), LONG: repeated(take(80), 272)}
    prompts[CACHED] = prompts[LONG]
    return prompts | {f"open {n}": Prompt(start + take(12)) for n in range(1, _OPEN_PROMPTS + 1)}


def _shortfalls(one: Answer, other: Answer) -> Iterator[float]:
    """How much less likely `other` finds each token of `one`, as long as both have written the
    same. A token that is not among its candidates is at most as likely as the last of them."""
    places = zip(one.tokens, other.tokens, one.logprobs, other.logprobs, strict=False)
    for token, others_token, own, theirs in places:
        logprobs = dict(theirs)
        yield dict(own)[token] - logprobs.get(token, min(logprobs.values()))
        if token != others_token:
            return


def gap(one: Answer, other: Answer) -> float:
    if one.logprobs and other.logprobs:
        return min(max(0, *_shortfalls(one, other), *_shortfalls(other, one)), _UNKNOWN_GAP)
    is_alike = (one.is_nan, one.is_copy) == (other.is_nan, other.is_copy)
    return 0 if is_alike else _UNKNOWN_GAP


def distance(one: Answers, other: Answers) -> float | None:
    """None where nothing can be said. Without logprobs, all models that copy look alike."""
    pairs = [(answer, other[name]) for name, answer in one.items() if name in other]
    gaps = [gap(*pair) for pair in pairs]
    return fmean(gaps) if any(gaps) or any(a.logprobs and b.logprobs for a, b in pairs) else None


def failed_copies(answers: Answers) -> int:
    return sum(answer.is_copy is False for answer in answers.values())


def copies_nothing(answers: Answers) -> bool:
    return failed_copies(answers) > 0 and not any(answer.is_copy for answer in answers.values())


def _fails_where(answer: Answer | None, right: Answer | None) -> bool:
    if not (answer and right and right.is_copy and not answer.is_copy):
        return False
    return gap(answer, right) >= _GROSS_GAP


def fault_in(answers: Answers, earlier: Answers) -> str | None:
    """What is wrong whatever the peers say. The `earlier` answers are this engine process's."""
    if any(answer.is_nan for answer in answers.values()):
        return "its engine's logprobs are NaN"
    if _fails_where(answers.get(CACHED), answers.get(LONG)):
        return "its engine copies a sequence from a new prompt, and fails to from its cache"
    if any(_fails_where(answer, earlier.get(name)) for name, answer in answers.items()):
        return "its engine fails to copy a sequence that it has copied before"
    if (drift := distance(answers, earlier) or 0) >= GROSS_DISTANCE:
        return (
            f"its engine's answers have moved from its earlier ones, by a distance of {drift:.1f}"
        )
    return None


def most_do_better(answers: Answers, peers: Collection[Answers]) -> bool:
    """Other weights may well fail one copy, so it takes all of them."""

    def does_better(peer: Answers) -> bool:
        copies = (name for name, answer in answers.items() if answer.is_copy is not None)
        return all(_fails_where(answers[name], peer.get(name)) for name in copies)

    return copies_nothing(answers) and 2 * sum(map(does_better, peers)) > len(peers)
