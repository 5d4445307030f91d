"""A sub-agent's prefill goes to the rank that has its parent's cache, on a signed request."""

import pytest

from sidecar.fake_engine import write_toy_model
from tests.support.kv import new_prefix
from tests.support.stack import ON_NIGHTLY, OURS, RUST, http
from tests.support.waiting import wait_until

KEY = "k3y-of-the-engine"
AFFINITY = {"dp_size": 4, "conversation_affinity": True, "auth_key": KEY}
VARIABLES = {"TRTLLM_SUBAGENT_AFFINITY_AUTH_KEY": KEY}


def start_pair(stack, **prefill):
    workers = stack.worker("prefill", **AFFINITY | prefill), stack.worker("decode", **AFFINITY)
    return *workers, stack.frontend(router_session_affinity_ttl_secs=60).wait_ready()


def as_child(session, parent="parent"):
    return {"x-dynamo-session-id": session, "x-dynamo-parent-session-id": parent}


def signed_metadata(engine):
    return {key: value for key, value in engine.calls[-1]["metadata"].items() if "subagent" in key}


def test_a_child_finds_its_parents_cache_and_the_key_shows_nowhere(stack):
    (file := stack.folder / "key.txt").write_bytes(f"\ufeff{KEY}\r\n".encode())
    flags = {"subagent_affinity_auth_key_file": file}
    prefill, decode, frontend = start_pair(stack, sidecar=flags, variables={"DYN_LOG": "debug"})
    prompt = [*new_prefix(), 11]
    frontend.complete(prompt, max_tokens=2, extra_headers={"x-dynamo-session-id": "parent"})
    assert not signed_metadata(prefill.engine)
    # The parent's rank was the first of the empty ones. With this on it, it is the fullest.
    prefill.engine.inject("stall")
    wait_until(lambda: not prefill.engine.state["used_blocks"])
    with frontend.raw_chat():
        wait_until(lambda: prefill.engine.state["used_blocks"])
        child = frontend.complete(prompt, max_tokens=2, extra_headers=as_child("child"))
        assert child.usage.prompt_tokens_details.cached_tokens == 128
        assert decode.engine.last_request["extra"]["conversation_id"] == "child"
        assert not signed_metadata(decode.engine)
        stranger = frontend.complete(
            prompt, max_tokens=2, extra_headers={"x-dynamo-session-id": "s"}
        )
        assert not stranger.usage.prompt_tokens_details.cached_tokens
    assert KEY not in prefill.sidecar.log + http.get(f"{prefill.probe_url}/status").text


@pytest.mark.parametrize("program", [OURS, RUST][: 1 + ON_NIGHTLY])
def test_the_signature_is_the_one_that_the_nightlys_rust_sidecar_makes(stack, program):
    # The model's name is signed too, and the Rust sidecar takes the path for it.
    stack.model = write_toy_model(stack.folder / "modèle").name
    prefill, _, frontend = start_pair(stack, program=program, variables=VARIABLES)
    headers = as_child('a "child"\\', "p/1")
    headers["x-dynamo-request-id"] = "7f1c0f0e-5f0a-4a53-9d3e-0123456789ab"
    assert frontend.post(prompt=[10], max_tokens=2, headers=headers).status_code == 200
    assert signed_metadata(prefill.engine) == {
        "x-trtllm-subagent-affinity-id": "p/1",
        "x-trtllm-subagent-affinity-auth": (
            "sha256=2c85416ea290c73c72b68f48b42e74822a1b6d85af615a550904f2aacedd0c5b"
        ),
    }
