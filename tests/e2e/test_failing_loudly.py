"""A bug of ours, a missing part and an unknown runtime are each reported as what they are."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.support.kv import event_options
from tests.support.stack import OURS, PYTHON, VERIFIED


def patched(*statements):
    """The sidecar, with these run first."""
    return PYTHON, "-c", "\n".join([*statements, "from sidecar.cli import main", "main()"])


def with_bug(module, method):
    """It strikes once the test has made the file `bug`."""
    return patched(
        f"import os, sidecar.worker.{module} as module",
        f"original = module.{method}",
        "def buggy(*arguments, **options):",
        "    if os.path.exists('bug'):",
        "        raise ZeroDivisionError('two\\nlines' + 'x' * 5000)",
        "    return original(*arguments, **options)",
        f"module.{method} = buggy",
    )


BUGS = {
    "KV upkeep": ("kv_events.prompts", "Prompts.trim"),
    "KV relay": ("kv_events.view", "View.withdraw_guesses"),
}


@pytest.mark.parametrize("place", BUGS)
def test_a_bug_in_a_task_of_the_relay_ends_the_sidecar_with_a_traceback(stack, place):
    options = event_options(1)
    worker = stack.worker("decode", with_bug(*BUGS[place]), **options)
    worker.wait_for_state("serving")
    (stack.folder / "bug").touch()
    assert worker.sidecar.exit_code(30) == 1
    assert worker.state_changes == ["serving", "draining"]
    assert stack.cards() == []
    assert "in buggy\nZeroDivisionError: two\\nlinesxx" in worker.sidecar.log
    assert "x" * 600 not in worker.sidecar.log


@pytest.mark.parametrize("role", ["agg", "prefill"])
def test_a_tokenizer_that_cannot_be_read_stops_the_start_even_without_the_models_check(stack, role):
    path = Path(stack.model, "tokenizer.json")
    path.write_text(path.read_text().replace("WordLevel", "FromTheFuture"))
    sidecar = stack.worker(role, variables=VERIFIED if role == "prefill" else {}).sidecar
    assert sidecar.exit_code(30) == 1
    assert f"cannot read {path} " in sidecar.log


def test_a_broken_config_is_not_blamed_on_discovery_and_an_empty_section_is_no_fault(stack):
    path = Path(stack.model, "tokenizer_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"added_tokens_decoder": None}))
    Path(stack.model, "config.json").write_text("{")
    sidecar = stack.worker().sidecar
    assert sidecar.exit_code(30) == 1
    assert "/config.json (Expecting" in sidecar.log


def test_without_a_tokenizer_file_the_status_says_what_is_lost(stack):
    Path(stack.model, "tokenizer.json").unlink()
    status = stack.worker("prefill", variables=VERIFIED).wait_for_state("serving")
    assert "no tokenizer.json, so stop strings" in status["warnings"][0]


def test_without_the_models_check_no_process_starts_and_cards_are_still_compared(stack):
    alone = patched("import asyncio", "asyncio.create_subprocess_exec = None")
    first = stack.worker(program=alone)
    assert first.wait_for_state("serving")["model_context_length"] == 131072
    frontend = stack.frontend().wait_ready()
    (template := stack.folder / "chat.jinja").write_text("{{ messages[0].content }}")
    odd = stack.worker(sidecar={"custom_jinja_template": template})
    odd.wait_for_reason("the checksum of chat template")
    assert len(stack.cards()) == 1
    frontend.wait_for_workers([first.engine, stack.worker().engine])
    assert first.state_changes == ["serving"]
    assert odd.engine.state["calls"] == 0


def test_an_untested_runtime_is_named_once_and_serves(stack):
    (later := stack.folder / "later/ai_dynamo_runtime-1.9.0.dist-info").mkdir(parents=True)
    (later / "METADATA").write_text("Name: ai-dynamo-runtime\nVersion: 1.9.0\n")
    path = ":".join(filter(None, [str(later.parent), stack.variables.get("PYTHONPATH")]))
    worker = stack.worker(variables={"PYTHONPATH": path})
    stack.frontend().wait_ready()
    status = worker.wait_for_state("serving")
    (warning,) = status["warnings"]
    assert (status["dynamo_version"], "1.9.0" in warning) == ("1.9.0", True)
    assert worker.sidecar.log.count(warning) == 1
    doctor = [*OURS, "doctor", f"--grpc-endpoint={worker.engine.address}", "--json"]
    rows = json.loads(subprocess.check_output(doctor, env=stack.variables | {"PYTHONPATH": path}))
    assert [row["result"] for row in rows["checks"] if "1.9.0" in row["detail"]] == ["warn"]


def test_a_router_mode_that_the_runtime_lacks_is_refused_with_the_remedy(stack):
    lacking = patched("from dynamo.llm import RouterMode", "del RouterMode.PowerOfTwoChoices")
    sidecar = stack.sidecar("127.0.0.1:1", lacking, router_mode="power-of-two")
    assert sidecar.exit_code(30) == 2
    assert "use least-loaded" in sidecar.log


def test_a_plane_that_the_runtime_lacks_is_refused_with_those_that_it_has(stack):
    sidecar = stack.sidecar("127.0.0.1:1", response_plane="velo")
    assert sidecar.exit_code(30) == 1
    assert ("'quic'" in sidecar.log, "Traceback" in sidecar.log) == (True, False)
