import os
import re
import sys

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("tests.support")
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
# PyTorch's threads would spin while they wait for cores that other tests have.
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=200
)
settings.register_profile("quick", settings.get_profile("seeded"), max_examples=25)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "seeded"))

# Costly cases, which `make test` leaves to `make test-all`. Most repeat a test in another topology
# or with another name.
EXHAUSTIVE = (
    r"test_a_choice_lands_in_content\w+\[(?!qwen3\]|deepseek_r1|mistral|gemma4)",
    r"test_(so_do_json|markers_of_several|without_structural)\w+\[(?!qwen3|step3|mistral)",
    r"test_a_forced_tool_call_that_comes_as_json\w+\[\w+-(?!qwen3|step3|mistral)",
    r"test_beside_a_leg_that_cannot_think_first\w+\[prefill",
    r"test_no_engine_dies_and_no_handoff\w+\[(?!qwen3_coder)",
    r"test_any_valid_call_is_allowed\w+\[(deepseek|glm)",
    r"test_a_valid_call_that_xgrammar_would_forbid\w+\[.*(deepseek|glm47|kimi)",
    r"test_a_constraint_allows_the_templates_form\w+\[.*(qwen25|nemotron|deepseek_v4|kimi_k2)",
    r"test_white_space_may_follow\w+\[.*(deepseek|kimi)",
    r"test_with_the_scope_always\w+\[-",
    r"test_real_servicer.py.*\[1.4(?! disaggregated)",
    r"test_an_idle_worker_on_nats_finds",
    r"test_a_worker_that_is_unlisted_says_so",
    r"test_a_fault_of_all_engines\w+\[1\]",
    r"test_a_cordon_outlasts",
    r"test_disaggregated_answers_equal",
    r"test_under_the_operator_one_worker\w+\[no Grove",
    r"test_no_old_leg_ends",
    r"test_under_grove_a_rollout",
    r"test_plain_loses_no_request",
    r"test_it_settles_and_follows",
    r"test_an_installation_of_a_release\w+\[(?!agg-b|disagg-3|plain)",
    r"test_leaks.py.*grpcio",
    r"test_the_demo_answers\[demo-disagg",
    r"test_each_topology_answers\w+\[(agg|disagg|agg_kv_router)-scripted",
    r"test_kv_routing.py.*\[agg nats",
    r"test_chats_under_a_system_prompt\w+\[prefill",
    r"test_a_mixed_pair\[.*engine1",
    r"test_handoffs_pass_both_ways\[.*prefill",
    r"test_a_fleet_is_upgraded\w+\[.*no events",
    r"test_last_release.py.*\[3f0667a",
    r"test_a_rolling_restart_under_load\w+\[disagg",
    r"test_rust_sidecars_are_replaced\w+\[disagg",
    r"test_a_burst_past_the_descriptor_limit\w+\[quic",
    r"test_workers_serve_withdraw_return\w+\[disagg",
    r"test_hidden_pods_are_counted",
    r"test_the_manuals_command_scores_as_the_hf_model_does",
    r"test_a_sick_worker_leaves\w+\[(?!agg-ours|prefill-rust|decode-b591289)",
    r"test_under_each_router_it_gets\w+\[(?!kv|round-robin)",
    r"test_a_leg_is_cordoned\w+\[prefill",
    r"test_a_rust_peer_with_a_dead\w+\[agg",
    r"test_the_printed_flags\w+\[(?!qwen3_coder|llama3_json|hermes-deepseek_r1)",
    r"test_a_real_template_is_compared\w+\[Hugging",
    r"test_up_finds_a_real\w+\[smol3",
    r"test_a_fault_of_a_template\w+\[(refusal|syntax)",
    r"test_the_prompt_is_that_of_transformers\[(byte|crlf)",
    r"test_with_the_scope_always\w+\[.*(hermes|deepseek|kimi)",
    r"test_of_two_conflicting_pods",
    r"test_a_real_model_is_downloaded_once",
    r"test_a_nats_outage\[frozen",
    r"test_a_fault_that_no_short_probe\w+\[late",
    r"test_a_failed_transfer_is_blamed\w+\[decode",
    r"test_a_template_that_fails_on_null\w+\[bare",
    r"test_a_poison_prompt\w+\[round-robin",
    r"test_every_selector_matches\w+\[(agg-kv|disagg-)",
)


_running = []


def _refuse_processes(event, _):
    if _running and event in ("subprocess.Popen", "os.posix_spawn", "os.fork"):
        pytest.fail("a unit test starts no process; mark this one with pytest.mark.process")


sys.addaudithook(_refuse_processes)


@pytest.fixture(autouse=True)
def _unit_tests_start_no_process(request):
    _running[:] = [] if request.node.get_closest_marker("process") else [request.node]
    yield
    _running.clear()


def pytest_itemcollected(item):
    if item.path.parent.name in ("e2e", "deploy", "dynamo_io"):
        item.add_marker("process")
    if any(re.search(pattern, item.nodeid) for pattern in EXHAUSTIVE):
        item.add_marker("exhaustive")
