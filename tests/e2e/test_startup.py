"""Start-up: what the sidecar waits for, what it gives up on, and what it registers."""

import shutil
import signal
import socket
import subprocess

import pytest

from tests.support.ports import free_port
from tests.support.stack import ON_NIGHTLY, OURS, RUST, VERIFIED, http
from tests.support.tiers import exhaustive_but
from tests.support.waiting import wait_until


def test_with_the_shipped_settings_it_waits_for_the_engine_and_says_so(stack):
    port = free_port()
    sidecar = stack.sidecar(f"127.0.0.1:{port}", variables=VERIFIED)
    sidecar.wait_for_log(f"waiting for the engine at 127.0.0.1:{port}")
    stack.engine(port=port, schema_revision=2)
    assert stack.frontend().wait_ready().complete([10], max_tokens=2).usage.completion_tokens == 2


def test_bad_settings_come_together_with_exit_code_2():
    arguments = ["--grpc-endpoint=https://x:1", "--grpc-connections=0", "--enable-rl"]
    result = subprocess.run([*OURS, *arguments], capture_output=True, text=True)
    assert result.returncode == 2
    named = [line.split()[1].rstrip(":") for line in result.stderr.splitlines()]
    assert named == ["--grpc-endpoint", "--model-path", "--grpc-connections", "--enable-rl"]


def test_a_unix_socket_and_another_name(stack):
    stack.engine(unix_socket="engine.sock", served_model_name="inner")
    sidecar = stack.sidecar("unix:engine.sock", served_model_name="outer")
    assert stack.frontend(model="outer").wait_ready().complete([10], max_tokens=1).model == "outer"
    assert (
        "clients must ask for 'outer', although the engine calls its model 'inner'" in sidecar.log
    )


def test_an_ipv6_engine(stack):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    engine = stack.engine(host="::1")
    stack.sidecar(f"http://[::1]:{engine.port}").wait_until_it_serves()


@pytest.mark.parametrize("role", ["agg", "prefill", "decode"])
@pytest.mark.skipif(ON_NIGHTLY, reason="the fields are those of 1.6.1")
def test_the_card_equals_that_of_the_rust_sidecar(stack, role):
    (topology := stack.folder / "topology").mkdir()
    (topology / "zone").write_text("west\n")
    (template := stack.folder / "chat.jinja").write_text("{{ messages[0].content }}")
    options = {
        "disaggregation_mode": role,
        "component": "mine",
        "endpoint": "ask",
        "endpoint_types": "chat",
        "context_length": 1000,
        "custom_jinja_template": template,
        "dyn_tool_call_parser": "hermes",
        "dyn_reasoning_parser": "qwen3",
        "dyn_default_thinking_mode": "disabled",
        "exclude_tools_when_tool_choice_none": "false",
    }
    variables = {
        "DYN_NAMESPACE": "shop",
        "DYN_NAMESPACE_WORKER_SUFFIX": "v2",
        "DYN_TOPOLOGY_ENABLED": "true",
        "DYN_TOPOLOGY_MOUNT_PATH": str(topology),
        "DYN_KV_TRANSFER_DOMAIN": "zone",
        "DYN_KV_TRANSFER_ENFORCEMENT": "preferred",
        "DYN_KV_TRANSFER_PREFERRED_WEIGHT": "0.5",
    }
    engine, cards = stack.engine(transceiver="python"), []
    for program in (RUST, OURS):
        sidecar = stack.sidecar(engine, program, variables, **options)
        cards.append({**stack.wait_for_card(), "instance_id": None})
        sidecar.kill()
        shutil.rmtree(stack.folder / "discovery")
    # All outside the checksum.
    cards[0]["card_json"]["runtime_config"] |= {
        "enable_local_indexer": True,
        "total_kv_blocks": 65536 * 32 // 16,
        "max_num_seqs": 2048,
        "max_num_batched_tokens": 8192,
        "kv_event_publishing_enabled": False,
    }
    cards[0]["card_json"]["runtime_config"]["runtime_data"] |= {
        "sidecar_compares_cards": True,
        "sidecar_tries_constraints": True,
        "sidecar_model_sampling": True,
        "sidecar_notation": {"is_harmony": False, "tools_sign": [], "call_start": ""},
        "token_budget": {
            "combined_limit": cards[0]["card_json"]["runtime_config"]["context_length"],
            "reject_prompt_overflow": False,
            "reject_total_overflow": False,
        },
    }
    assert cards[1] == cards[0]


def test_taints_and_a_required_topology_warn_while_the_router_ignores_them(stack):
    def warned(frontend):
        wait_until(frontend.answers)
        return [" ".join(w for w in leg.status["warnings"] if "ignores" in w) for leg in legs]

    (topology := stack.folder / "topology").mkdir()
    (topology / "zone").write_text("a")
    variables = {
        "DYN_TOPOLOGY_ENABLED": "true",
        "DYN_TOPOLOGY_MOUNT_PATH": str(topology),
        "DYN_KV_TRANSFER_DOMAIN": "zone",
    }
    legs = [stack.worker(role, variables=variables) for role in ("prefill", "decode")]
    plain, kv = (stack.frontend(router_mode=mode).wait_ready() for mode in ("round-robin", "kv"))
    assert ["required topology" in warning for warning in warned(plain)] == [True, True]
    http.post(f"{legs[0].system_url}/engine/update/model_taints", json={"taints": ["slow"]})
    assert ["taints" in warning for warning in warned(plain)] == [True, False]
    legs[0].sidecar.wait_for_log(line := "a router that ignores this worker's taints")
    assert warned(kv) == ["", ""]
    assert legs[0].sidecar.log.count(line) == 1


@pytest.mark.parametrize("number", exhaustive_but([signal.SIGTERM, signal.SIGINT], signal.SIGINT))
def test_a_signal_during_start_up_leaves_nothing_behind(stack, number):
    (temporary := stack.folder / "temporary").mkdir()
    sidecar = stack.sidecar("127.0.0.1:1", variables={"TMPDIR": str(temporary), **VERIFIED})
    wait_until(lambda: any(path.is_dir() for path in temporary.iterdir()), "the model's check")
    sidecar.signal(number)
    assert (sidecar.exit_code(), list(temporary.iterdir())) == (0, [])
