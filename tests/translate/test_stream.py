import math
from collections import defaultdict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sidecar.openengine.v1 import generation_pb2 as pb
from sidecar.worker.translate.errors import ErrorKind, RequestError
from sidecar.worker.translate.plan import Plan
from sidecar.worker.translate.stream import AnswerStream
from tests.support.messages import any_message, finished, tokens

EOS = 2


def new_stream(**fields):
    return AnswerStream(Plan("id", 5, 100, stop_ids=frozenset({EOS}), **fields))


def answer_of(stream, messages):
    """For each choice, the chunks joined as the frontend would join them."""
    choices = defaultdict(lambda: defaultdict(list))
    for chunk in (chunk for message in messages for chunk in stream.receive(message)):
        choice = choices[chunk.pop("index")]
        assert "finish_reason" not in choice
        for key, value in chunk.items():
            choice[key] = choice[key] + value if isinstance(value, list) else value
    assert stream.receive_status("OK", "") == []
    return choices


@given(
    st.lists(st.lists(st.integers(1, 4), max_size=8), min_size=1, max_size=3),
    st.sampled_from([None, 0, 2]),
    st.randoms(use_true_random=False),
)
def test_the_answer_does_not_depend_on_how_tokens_are_split(outputs, logprobs, random):
    whole = [m for i, ids in enumerate(outputs) for m in (tokens(*ids, index=i), finished(index=i))]
    split, left = [], dict(enumerate(outputs))
    while left:
        index = random.choice(list(left))
        if ids := left.pop(index):
            count = random.randint(0, len(ids))
            split.append(tokens(*ids[:count], index=index))
            left[index] = ids[count:]
        else:
            split.append(finished(index=index))
    fields = {"choices": len(outputs), "logprobs": logprobs}
    answer = answer_of(new_stream(**fields), split)
    assert answer == answer_of(new_stream(**fields), whole)
    for index, ids in enumerate(outputs):
        assert answer[index]["token_ids"] == ids
        assert answer[index]["completion_usage"]["completion_tokens"] == len(ids)
        assert answer[index]["log_probs"] == ([] if logprobs is None else [-i / 8 for i in ids])


@given(st.lists(any_message, max_size=6), st.sampled_from(["OK", "UNAVAILABLE"]), st.integers(1, 2))
def test_any_order_of_events_gives_a_whole_answer_or_a_typed_error(messages, status, choices):
    stream, chunks, failed = new_stream(choices=choices, logprobs=1), [], False
    try:
        for message in messages:
            chunks += [] if stream.complete else stream.receive(message)
        stream.receive_status(status, "")
    except RequestError:
        failed = True
    ended = sorted(chunk["index"] for chunk in chunks if "finish_reason" in chunk)
    assert failed != (ended == list(range(choices)))
    for chunk in (chunk for chunk in chunks if chunk["token_ids"]):
        assert len(chunk["token_ids"]) == len(chunk["log_probs"]) == len(chunk["top_logprobs"])
        assert all(map(math.isfinite, chunk["log_probs"]))


def test_only_the_stop_token_waits_and_it_leaves_with_the_usage():
    stream = new_stream()
    assert stream.receive(tokens(7, 8, EOS)) == [{"token_ids": [7, 8], "index": 0}]
    (last,) = stream.receive(finished(usage=pb.Usage(prompt_tokens=6, cached_prompt_tokens=9)))
    assert (last["token_ids"], last["finish_reason"]) == ([EOS], "stop")
    assert last["completion_usage"] == {
        "prompt_tokens": 6,
        "completion_tokens": 3,
        "total_tokens": 9,
        "prompt_tokens_details": {"cached_tokens": 6},
    }


def test_a_held_token_goes_out_when_released_or_followed():
    stream = new_stream()
    stream.receive(tokens(EOS))
    assert [chunk["token_ids"] for chunk in stream.receive(tokens(7))] == [[EOS], [7]]
    stream.receive(tokens(EOS))
    assert [chunk["token_ids"] for chunk in stream.release_held()] == [[EOS]]
    assert stream.receive(finished())[0]["token_ids"] == []


@pytest.mark.parametrize("late", [tokens(7), finished()])
def test_nothing_may_follow_the_finish_of_a_choice(late):
    stream = new_stream(choices=2)
    stream.receive(finished())
    with pytest.raises(RequestError, match="already finished") as caught:
        stream.receive(late)
    assert caught.value.kind is ErrorKind.FAILED


def test_missing_prompt_logprobs_are_not_passed_over():
    with pytest.raises(RequestError, match="prompt logprobs"):
        new_stream(prompt_logprobs=1).receive(finished())
