"""`check-model` and the search for parsers, against the real frontend and transformers."""

import json
import os
import shutil
import tempfile

import pytest
from tokenizers import Tokenizer

from sidecar.tools.check_model.prompts import NULL_REMEDY
from sidecar.worker.model import chats
from sidecar.worker.model.private_frontend import run_private
from sidecar.worker.model.search.reference import Reference
from sidecar.worker.model.templates import read_template
from tests.e2e.test_up import host  # noqa: F401
from tests.support.family_templates import (
    CALLS,
    THINKING,
    UNKNOWN_CALLS,
    WRITERS,
    set_template,
    template_of,
    write_model,
)
from tests.support.ports import free_port
from tests.support.real_model import MODEL, reference_prompt, small_files
from tests.support.stack import VERIFIED, Client, http
from tests.support.tiers import exhaustive_but

GRANITE = "ibm-granite/granite-4.0-350m"
SMOL_3 = "HuggingFaceTB/SmolLM3-3B"
# Not the call with which the parsers were found.
CALL = ("plan_route", {"note": "round the cape", "by_night": False})
BODIES = [
    {"messages": [{"role": "system", "content": "Be brief."}, chats.USER]},
    {"messages": [chats.USER], "tools": chats.TOOLS},
    {"messages": [chats.USER], **chats.thinking(False)},
    chats.tool_turn(""),
]


def check(stack, model, *flags):
    done = stack.command("check-model", model, "--json", *flags)
    report = json.loads(done.stdout)
    assert (done.returncode, done.stderr) == (int(not report["ok"]), "")
    report["problems"] = {row["check"]: row for row in report["checks"] if row["result"] != "pass"}
    return report


def results(report):
    return {name: row["result"] for name, row in report["problems"].items()}


def answer_through_up(host, flags, tokens, tools, **variables):  # noqa: F811
    admin = free_port()
    up = host.serve(*flags, STAND_IN_ADMIN_PORT=str(admin), **variables)
    fault = {"kind": "tokens", "tokens": tokens}
    http.post(f"http://127.0.0.1:{admin}/faults", json=fault).raise_for_status()
    options = {"reasoning_effort": "high", **chats.thinking(True)}
    reply = Client(host.url, "toy").chat("Plan it.", tools=tools, extra_body=options)
    message = reply.choices[0].message
    calls = [(c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls or ()]
    return up, (getattr(message, "reasoning_content", None) or "").strip(), calls


@pytest.mark.parametrize(
    ("calls", "thinking"),
    exhaustive_but(
        [*((name, None) for name in CALLS), *(("hermes", name) for name in THINKING)],
        ("hermes", "deepseek_r1"),
    ),
)
def test_each_family_is_known_and_its_prompts_are_those_of_transformers(stack, calls, thinking):
    folder = stack.folder / "model"
    model = write_model(folder, template_of(CALLS[calls], THINKING.get(thinking)))
    report = check(stack, model.path)
    assert report["ok"], report["problems"]
    assert set(report["problems"]) <= {"tool-call parser", "reasoning parser"}
    (row,) = (row for row in report["checks"] if row["check"] == "tool-call parser")
    assert calls in row["detail"].replace(",", " ").split()
    reference = Reference(folder, read_template(folder, None))
    for body in BODIES:
        assert reference.encode(reference.render(body)) == reference_prompt(model.path, body)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "flags", "warnings"),
    [
        (MODEL, [], {"tools", "tool results", "call with null content"}),
        (GRANITE, ["--dyn-tool-call-parser", "hermes"], set()),
        (
            SMOL_3,
            ["--dyn-reasoning-parser", "basic"],
            {"tools", "tool results", "call with null content", "tool-call parser"},
        ),
    ],
)
def test_a_real_template_is_compared_with_transformers(stack, name, flags, warnings):
    folder = small_files(name)
    weights = set(folder.glob("*.safetensors"))
    report = check(stack, name)
    assert (report["flags"], results(report)) == (flags, dict.fromkeys(warnings, "warn"))
    reference = Reference(folder, read_template(folder, None))
    for body in BODIES:
        assert reference.encode(reference.render(body)) == reference_prompt(folder, body)
    # Another test may fetch those of the demo's model meanwhile.
    assert name == MODEL or set(folder.glob("*.safetensors")) == weights


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "text", "understood"),
    [
        (GRANITE, WRITERS["hermes"]([CALL]), ["", [CALL]]),
        (SMOL_3, "<think>\nI see.\n</think>\nAye.", ["I see.", []]),
    ],
    ids=["granite", "smol3"],
)
def test_up_finds_a_real_models_parsers_while_its_engine_loads(host, name, text, understood):  # noqa: F811
    folder = small_files(name)
    host.stack.model = name
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    end = json.loads((folder / "generation_config.json").read_text())["eos_token_id"]
    tokens = [*tokenizer.encode(text, add_special_tokens=False).ids, end]
    variables = {"STAND_IN_VOCAB_SIZE": "200000", "DYN_REASONING_PARSER": "auto"}
    # SmolLM3's template writes no calls, so no parser is found for them.
    tools = chats.TOOLS if name == GRANITE else None
    up, *got = answer_through_up(host, ["--dyn-tool-call-parser=auto"], tokens, tools, **variables)
    assert got == understood
    assert "finding the model's parsers" in up.log


def test_where_no_parser_fits_none_is_suggested(stack):
    model = write_model(stack.folder / "model", template_of(UNKNOWN_CALLS))
    report = check(stack, model.path)
    assert (report["flags"], results(report)) == ([], {"tool-call parser": "fail"})
    assert "!run read_tide" in report["problems"]["tool-call parser"]["detail"]


def test_a_named_parser_that_does_not_fit_is_a_finding_and_one_that_does_is_kept(stack):
    model = write_model(stack.folder / "model", template_of(CALLS["hermes"], THINKING["qwen3"]))
    named = "--dyn-tool-call-parser=pythonic", "--dyn-reasoning-parser=qwen3"
    done = stack.command("check-model", model.path, *named)
    assert (done.returncode, done.stdout.count("FAIL")) == (1, 1)
    assert "pythonic does not read" in done.stdout
    assert done.stdout.endswith("--dyn-tool-call-parser hermes --dyn-reasoning-parser qwen3\n")


@pytest.mark.parametrize(
    "guard",
    exhaustive_but(["", " if m.content is not none"], " if m.content is not none"),
    ids=["bare", "guarded"],
)
@pytest.mark.exhaustive
def test_a_template_that_fails_on_null_is_named_at_start_and_the_remedy_works(stack, guard):
    template = template_of(CALLS["hermes"]).replace("m.content or ''", f"'' + m.content{guard}")
    stack.model = write_model(stack.folder / "model", template).path
    warnings = stack.worker(variables=VERIFIED).wait_for_state("serving")["warnings"]
    assert sum("`content: null`" in warning for warning in warnings) == 1
    report = check(stack, stack.model)
    assert results(report) == {"call with null content": "fail"}
    assert report["problems"]["call with null content"]["remedy"].endswith(NULL_REMEDY)
    (mended := stack.folder / "mended.jinja").write_text(f"{NULL_REMEDY}\n{template}")
    assert results(check(stack, stack.model, f"--custom-jinja-template={mended}")) == {}


@pytest.mark.parametrize(
    ("start", "check_name", "result", "cause"),
    [
        (
            "{% if messages[0].role == 'system' %}{{ raise_exception('no system') }}{% endif %}",
            "system message",
            "fail",
            "no system",
        ),
        ("{{ 'a-b'.partition('-')[0] }}", "plain chat", "fail", "although transformers renders"),
        ("{{ {'a': none} }}", "plain chat", "warn", "where transformers writes"),
        ("{% if %}", "files", "fail", "cannot read the chat template"),
    ],
    ids=["refusal", "python method", "other text", "syntax"],
)
def test_a_fault_of_a_template_gets_its_cause(stack, start, check_name, result, cause):
    model = write_model(stack.folder / "model", start + template_of(CALLS["hermes"]))
    row = check(stack, model.path)["problems"][check_name]
    assert (row["result"], cause in row["detail"], bool(row["remedy"])) == (result, True, True)


def test_a_model_that_is_not_there_is_a_finding_and_nothing_is_left_behind(stack):
    (temporary := stack.folder / "tmp").mkdir()
    stack.variables |= {"TMPDIR": str(temporary), "HF_HUB_OFFLINE": "1"}
    assert check(stack, stack.model)["ok"]
    shutil.rmtree(stack.model)
    os.mkdir(stack.model)
    assert (results(check(stack, stack.model)), os.listdir(temporary)) == ({"files": "fail"}, [])


@pytest.mark.exhaustive
def test_a_template_that_wants_null_content_and_arguments_as_text_gets_its_parser(stack):
    calls = CALLS["deepseek_v3"].replace(
        "c.function.arguments | tojson", "'' + c.function.arguments"
    )
    template = template_of(calls).replace(
        "if m.tool_calls", "if m.tool_calls and m.content is none"
    )
    report = check(stack, write_model(stack.folder / "model", template).path)
    assert report["flags"] == ["--dyn-tool-call-parser", "deepseek_v3"]
    assert NULL_REMEDY not in str(report["problems"].values())


@pytest.mark.exhaustive
def test_a_template_in_chat_template_json_is_read_and_a_broken_file_is_named(stack):
    folder = stack.folder / "model"
    write_model(folder, template_of(CALLS["hermes"]))
    set_template(folder, "")
    own = {"chat_template": template_of(CALLS["hermes"])}
    (folder / "chat_template.json").write_text(json.dumps(own))
    assert check(stack, folder)["flags"] == ["--dyn-tool-call-parser", "hermes"]
    (folder / "special_tokens_map.json").touch()
    assert "special_tokens_map.json" in check(stack, folder)["problems"]["files"]["detail"]


async def test_a_log_line_in_the_middle_of_a_checks_result_does_not_spoil_it(tmp_path, monkeypatch):
    (tmp_path / "talkative.py").write_text(
        "import os\n"
        'os.write(1, b\'{"result": {"rows":\')\n'
        'os.write(2, b\'{"level": "INFO"}\\n\')\n'
        "os.write(1, b' []}}\\n')\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert (await run_private("talkative", {})).result == {"rows": []}


async def test_with_no_temporary_folder_the_checks_say_so_and_leave_the_home_alone(monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", "/no/such/folder")
    assert (
        "set TMPDIR"
        in (await run_private("sidecar.tools.check_model:check_in_child", {})).error.remedy
    )
