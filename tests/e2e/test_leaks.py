"""Every ending of a request frees it by reference counting alone, in each role and phase."""

import json
import re
import signal

import pytest

from tests.support import no_collector
from tests.support.stack import PYTHON, Stack
from tests.support.tiers import exhaustive_but
from tests.support.waiting import wait_until

IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "aGkh" * 50_000}}
CHAT = {"messages": [{"role": "user", "content": [{"type": "text", "text": "w20"}, IMAGE]}]}
LONG = CHAT | {"max_tokens": 4000}
FAULTS = [
    {"kind": "cut"},
    {"kind": "abort"},
    {"kind": "malformed", "shape": "garbage_bytes"},
    {"kind": "status", "code": "INVALID_ARGUMENT"},
    {"kind": "status", "code": "CANCELLED", "message": "CANCELLED"},
    {"kind": "error", "code": "OVERLOADED"},
    {"kind": "error", "message": "CUDA error"},
]
OPTIONS = [
    {},
    {"stop": ["w"]},
    {"n": 2},
    {"logprobs": True, "top_logprobs": 2},
    {"min_tokens": 10**6, "max_tokens": None},
    {"guided_choice": ["w1", "w2"]},
    {"guided_regex": "(a"},
    {"guided_json": {"enum": list(range(20_000))}},
]


class Fleet:
    def __init__(self, stack, roles, transport):
        options = {
            "program": (PYTHON, no_collector.__file__),
            "sidecar": {"enable_multimodal": True, "grpc_transport": transport},
            "modalities": "image",
            "guided_backend": "xgrammar",
            "step_ms": 2,
        }
        self.workers = [stack.worker(role, **options) for role in roles]
        self.frontend = stack.frontend().wait_ready()

    def ask(self, **options):
        return self.frontend.post("chat/completions", **CHAT | {"max_tokens": 4} | options)

    def assert_nothing_is_held(self):
        for worker in self.workers:
            wait_until(
                lambda worker=worker: not held_by(worker.sidecar), held_by(worker.sidecar), 15
            )


def held_by(sidecar):
    reports = sidecar.log.count("holds: ")
    sidecar.signal(signal.SIGUSR1)
    sidecar.wait_for_log("holds: ", reports + 1)
    return json.loads(re.findall("holds: (.*)", sidecar.log)[-1])


@pytest.fixture(
    scope="module",
    params=exhaustive_but(
        ["agg-builtin", "prefill decode-builtin", "agg-grpcio"],
        "agg-builtin",
        "prefill decode-builtin",
    ),
)
def fleet(request, tmp_path_factory):
    roles, transport = request.param.split("-")
    with Stack(tmp_path_factory.mktemp("leaks")) as stack:
        yield Fleet(stack, roles.split(), transport)


def test_answers_and_refusals(fleet):
    assert {fleet.ask(**options).status_code for options in OPTIONS} == {200, 400}
    fleet.assert_nothing_is_held()


def test_a_request_that_streams_holds_no_prompt(fleet):
    worker = fleet.workers[-1]
    earlier = len(worker.engine.calls)
    with fleet.frontend.raw_chat(**LONG) as client:
        client.recv(1)
        wait_until(lambda: any(call["tokens_sent"] > 20 for call in worker.engine.calls[earlier:]))
        held = held_by(worker.sidecar)
    assert held["Request"] == 1
    assert "DynamoRequest" not in held
    # grpcio keeps a call's message for as long as the call.
    assert "UnaryStreamCall" in held or not [kind for kind in held if "large" in kind]


@pytest.mark.parametrize("after_tokens", [0, 1])
def test_the_engines_faults(fleet, after_tokens):
    for worker in fleet.workers:
        for fault in FAULTS:
            worker.engine.inject(**fault, after_tokens=after_tokens)
            fleet.ask()
    fleet.assert_nothing_is_held()


@pytest.mark.parametrize("after_tokens", [0, 1])
def test_a_client_that_leaves(fleet, after_tokens):
    for worker in fleet.workers[-1 if after_tokens else 0 :]:
        engine = worker.engine
        engine.inject("stall", after_tokens=after_tokens, seconds=1)
        before = engine.state["calls"]
        with fleet.frontend.raw_chat(**LONG):
            wait_until(lambda engine=engine, before=before: engine.state["calls"] > before)
            if after_tokens:
                wait_until(lambda engine=engine: engine.calls[-1]["tokens_sent"])
        engine.wait_idle()
    fleet.assert_nothing_is_held()


def test_an_engine_that_dies(fleet):
    worker = fleet.workers[-1]
    worker.engine.inject("stall")
    with fleet.frontend.raw_chat(**LONG) as client:
        wait_until(lambda: worker.status["open_engine_calls"])
        worker.engine.kill()
        client.recv(1)
    fleet.assert_nothing_is_held()
