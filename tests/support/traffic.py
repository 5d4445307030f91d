"""Clients that check every answer against the script."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from sidecar.fake_engine import scripted_tokens
from tests.support.stack import words
from tests.support.waiting import wait_until


def assert_whole_answer(frontend, count=3, prompt=(10, 11)):
    reply = frontend.post(prompt=prompt, max_tokens=count)
    assert reply.status_code == 200, reply.text
    (choice,) = reply.json()["choices"]
    assert choice["text"].strip() == words(scripted_tokens(prompt, count))
    assert choice["finish_reason"] == "length"


@contextmanager
def open_streams(frontend, engines, tokens, count=2):
    """Long answers, which each of `engines` has begun, and which must all turn out whole."""
    with ThreadPoolExecutor(count) as clients:
        answers = [clients.submit(assert_whole_answer, frontend, tokens) for _ in range(count)]

        def begun(engine):
            return any(call["outcome"] == "open" and call["tokens_sent"] for call in engine.calls)

        wait_until(lambda: all(map(begun, engines)), "open streams")
        yield
        for answer in answers:
            answer.result()


@contextmanager
def steady_load(frontend, tokens=20, clients=6):
    """Requests without pause, none of which may fail. Yields a list of those that are done."""
    stop, done, numbers = threading.Event(), [], itertools.count()

    def ask_again_and_again():
        while not stop.is_set():
            assert_whole_answer(frontend, tokens, (10 + next(numbers) % 1000,))
            done.append(True)

    with ThreadPoolExecutor(clients) as pool:
        runs = [pool.submit(ask_again_and_again) for _ in range(clients)]
        try:
            yield done
        finally:
            stop.set()
        for run in runs:
            run.result()
