import re
import subprocess

import pytest

from sidecar.worker.config import SETTINGS, ConfigError, parse_config
from tests.support.stack import OURS, RUST

BASE = ["--grpc-endpoint=h:1", "--model-path=org/model"]


def problems(*argv, **environ):
    with pytest.raises(ConfigError) as caught:
        parse_config(argv, environ)
    return caught.value.problems


@pytest.mark.integration
def test_every_flag_variable_and_default_of_the_rust_sidecar_is_taken():
    rust_help = subprocess.run([*RUST, "--help"], capture_output=True, text=True).stdout
    entries = re.split(r"\n +(?=--[a-z])", rust_help)[1:]
    assert len(entries) == 23
    for entry in entries:
        setting = SETTINGS[entry.split()[0][2:].replace("-", "_")]
        variable, default = (re.search(rf"\[{k}: ([^=\]]+)", entry) for k in ("env", "default"))
        assert setting.variable == (variable and variable[1])
        assert default is None or setting.default == default[1]


@pytest.mark.parametrize("flag", ["--version", "--help"])
@pytest.mark.integration
def test_version_and_help(flag):
    assert "trtllm-sidecar " in subprocess.check_output([*OURS, flag], text=True)


def test_a_flag_beats_a_variable_and_each_source_is_kept():
    environ = {"DYN_NAMESPACE": "env", "DYN_COMPONENT": "part", "DYN_ENDPOINT": ""}
    config = parse_config([*BASE, "--namespace", "flag"], environ)
    assert config.endpoint_path == "flag.part.generate"
    sources = [config.sources[name] for name in ("namespace", "component", "endpoint")]
    assert sources == ["--namespace", "DYN_COMPONENT", "default"]
    assert config.model_name == "org/model"


@pytest.mark.parametrize("namespace", ["shop", "shop-v2"])
def test_the_suffix_is_added_once(namespace):
    environ = {"DYN_NAMESPACE": namespace, "DYN_NAMESPACE_WORKER_SUFFIX": "v2"}
    assert parse_config(BASE, environ).endpoint_path == "shop-v2.backend.generate"


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("engine:50051", "engine:50051"),
        (" 10.0.0.1:1 ", "10.0.0.1:1"),
        ("http://engine:5/", "engine:5"),
        ("http://engine", "engine:80"),
        ("grpc://[::1]:5", "[::1]:5"),
        ("[fe80::1]:5", "[fe80::1]:5"),
        ("unix:/run/e.sock", "unix:/run/e.sock"),
        ("unix:///run/e.sock", "unix:/run/e.sock"),
    ],
)
def test_endpoint_forms(text, address):
    assert str(parse_config([*BASE, f"--grpc-endpoint={text}"], {}).grpc_endpoint) == address


@pytest.mark.parametrize(
    ("argument", "remedy"),
    [
        *((f"--grpc-endpoint={text}", "HOST:PORT") for text in ("h", "::1:5", "[x]:5", "h:1/v1")),
        ("--grpc-endpoint=https://h:1", "no TLS"),
        ("--grpc-endpoint=h:65536", "1 to 65535"),
        ("--grpc-endpoint=unix:", "107 bytes"),
        ("--model-path=/no/such/folder", "no such folder"),
        ("--context-length=0", "from 1 to"),
        ("--context-length", "needs a value"),
        ("--grpc-retry-interval-secs=nan", "number of seconds"),
        ("--grpc-retry-interval-secs=0", "above 0"),
        ("--disaggregation-mode=encode", "encoder's output"),
        ("--route-to-encoder", "encoder's output"),
        ("--enable-rl", "update weights"),
        ("--endpoint-types=embeddings", "chat, completions"),
        ("--namespace=a.b", "letters"),
        ("--dyn-tool-call-parser=nope", "hermes"),
        ("--custom-jinja-template=/no/file", "check the path"),
        ("--grpc-conections=2", "did you mean --grpc-connections"),
        ("--endpoint=dyn://a.b", "dyn://NAMESPACE.COMPONENT.NAME"),
        ("--endpoint-types=none,chat", "both or none"),
        ("--model-aliases=,", "not empty"),
        ("--revision=../x", "branch or tag"),
        ("--router-mode=fastest", "round-robin"),
        ("--active-decode-blocks-threshold=0.5", "needs --router-mode"),
        ('--dyn-structural-tag={"scop": "auto"}', "unknown field `scop`"),
        ('--dyn-structural-tag={"reasoning_boundary": "backend"}', "Invalid enum value"),
        ("--dyn-structural-tag=maybe", "use true, false, or a JSON object"),
        ("--max-seq-len=0", "from 1 to"),
        ("stray", "not a flag"),
    ],
)
def test_a_bad_setting_is_named_with_its_remedy(argument, remedy):
    (problem,) = problems(*BASE, argument)
    assert problem.startswith(argument.partition("=")[0])
    assert remedy in problem


def test_the_spellings_of_the_in_process_worker():
    flags = ["--model=a/b", "--max-seq-len=9", "--dyn-endpoint-types=chat", "--no-publish-metrics"]
    flags += ["--no-exclude-tools-when-tool-choice-none", "--no-dyn-enable-structural-tag"]
    environ = {"DYN_TRTLLM_DISAGGREGATION_MODE": "prefill", "DYN_TRTLLM_PUBLISH_METRICS": "1"}
    config = parse_config([BASE[0], *flags], environ)
    assert (config.model_path, config.context_length, config.endpoint_types) == (
        "a/b",
        9,
        ("chat",),
    )
    assert (config.publish_metrics, config.exclude_tools_when_tool_choice_none) == (False, False)
    assert (config.dyn_structural_tag, config.endpoint_path) == (None, "dynamo.prefill.generate")
    assert (
        parse_config(
            [*BASE, "--disaggregation-mode=prefill_and_decode"], {}
        ).disaggregation_mode.value
        == "agg"
    )
    assert parse_config([*BASE, "--endpoint=dyn://a.b.c"], environ).endpoint_path == "a.b.c"


def test_the_frontends_router_variables_do_not_reach_the_card():
    environ = {"DYN_ROUTER_MODE": "kv", "DYN_ACTIVE_DECODE_BLOCKS_THRESHOLD": "0.5"}
    config = parse_config(BASE, environ)
    assert (config.router_mode, config.router_options) == (None, {})


def test_options_of_structural_tags_go_over_the_defaults():
    tags = parse_config(BASE, {"DYN_STRUCTURAL_TAG": '{"schema": "strict"}'}).dyn_structural_tag
    assert (tags["scope"], tags["schema"]) == ("auto", "strict")


def test_a_revision_of_a_folder_is_refused(tmp_path):
    assert "is a folder" in problems(*BASE, f"--model-path={tmp_path}", "--revision=v1")[0]


@pytest.mark.parametrize("saved", ["kéy", "kéy\n", "\ufeffkéy\r\n", "\n kéy \n\n"])
def test_a_key_file_as_editors_save_it(tmp_path, saved):
    (file := tmp_path / "key").write_bytes(saved.encode())
    config = parse_config([*BASE, f"--subagent-affinity-auth-key-file={file}"], {})
    assert config.subagent_key.text == "kéy"
    assert "kéy" not in repr(config)


@pytest.mark.parametrize(
    "saved", [b"", b"one\ntwo", "key".encode("utf-16"), b"k\xe9y", b"k" * 5000]
)
def test_a_key_file_that_holds_no_clear_key(tmp_path, saved):
    (file := tmp_path / "key").write_bytes(saved)
    assert "one line of UTF-8" in problems(*BASE, f"--subagent-affinity-auth-key-file={file}")[0]


def test_the_key_comes_from_the_engines_config_too_and_is_never_quoted():
    overrides = '--override-engine-args={"internal_request_auth_key": "k"}'
    assert parse_config([*BASE, overrides], {}).subagent_key.text == "k"
    assert "s3cret" not in str(problems(*BASE, "--subagent-affinity-auth-key-file=s3cret"))
    assert "3cret" not in str(problems(*BASE, "--subagent-affinity-auth-key", "-s3cret"))


def test_switches_that_cannot_apply_may_be_set_to_false():
    assert not parse_config(BASE, {"DYN_ENABLE_RL": "false", "DYN_ROUTE_TO_ENCODER": "0"}).enable_rl


def test_problems_show_no_password_and_no_control_character():
    text = "\n".join(problems("--grpc-endpoint=http://u:secret@h:1", DYN_NAMESPACE="a\x1b[2Jb"))
    assert "secret" not in text
    assert r"DYN_NAMESPACE: cannot use 'a\x1b[2Jb'" in text


def test_a_command_that_needs_no_model_takes_a_revision():
    assert parse_config(["--grpc-endpoint=a:1", "--revision=v1"], {}, unneeded={"model_path": ""})
