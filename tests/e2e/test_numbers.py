"""Numbers that would end or block the engine, sent through the real frontend."""

import pytest

from sidecar.fake_engine import scripted_tokens
from tests.support.stack import RUST, Stack, words
from tests.support.traffic import assert_whole_answer
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def frontend(tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("numbers")) as stack:
        stack.worker(max_batch_size=4)
        yield stack.frontend().wait_ready()


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 2e-38},
        {"temperature": 1e-5, "repetition_penalty": 0.0011},
        {"top_p": 1e-44},
        {"top_k": 2**31 - 1},
        {"n": 4},
    ],
    ids=str,
)
def test_these_are_served(frontend, options):
    reply = frontend.post(prompt=[10], max_tokens=3, **options).json()
    first = next(choice for choice in reply["choices"] if choice["index"] == 0)
    assert first["text"].strip() == words(scripted_tokens([10], 3))


@pytest.mark.parametrize(
    ("options", "limit"),
    [({"repetition_penalty": 2e-38}, "from 0.001"), ({"n": 5}, "at most 4")],
    ids=str,
)
def test_these_are_refused_with_their_limit(frontend, options, limit):
    reply = frontend.post(prompt=[10], max_tokens=3, **options)
    assert (reply.status_code, limit in reply.text) == (400, True)
    assert_whole_answer(frontend)


def test_behind_the_rust_sidecar_a_vanishing_temperature_does_end_the_engine(stack):
    engine = stack.worker(program=RUST).engine
    frontend = stack.frontend().wait_ready()
    assert frontend.post(prompt=[10], max_tokens=3, temperature=2e-38).status_code >= 500
    wait_until(lambda: engine.popen.poll(), "the engine's end")
