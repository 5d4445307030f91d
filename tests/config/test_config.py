import re
import subprocess
from pathlib import Path

import pytest

from sidecar.config import ConfigError, parse_config
from sidecar.config.parser import SETTINGS, flag_of
from tests.support.stack import OURS, RUST

BASE = ["--grpc-endpoint=h:1", "--model-path=org/model"]


def problems(*argv, **environ):
    with pytest.raises(ConfigError) as caught:
        parse_config(argv, environ)
    return caught.value.problems


def test_every_flag_variable_and_default_of_the_rust_sidecar_is_taken():
    rust_help = subprocess.run([*RUST, "--help"], capture_output=True, text=True).stdout
    entries = re.split(r"\n +(?=--[a-z])", rust_help)[1:]
    assert len(entries) == 23
    for entry in entries:
        setting = SETTINGS[entry.split()[0][2:].replace("-", "_")]
        variable, default = (re.search(rf"\[{k}: ([^=\]]+)", entry) for k in ("env", "default"))
        assert setting.variable == (variable and variable[1])
        assert default is None or setting.default == default[1]


def test_the_manual_lists_every_setting():
    page = (Path(__file__).parents[2] / "docs" / "configuration.md").read_text()
    rows = re.findall(r"^\| (`--\S+`|) ?\| (`\w+`|) ?\| (`\S+`|) ?\|", page, re.MULTILINE)
    assert sorted(tuple(cell.strip("`") for cell in row) for row in rows) == sorted(
        (flag_of(name) if s.has_flag else "", s.variable or "", s.default or "")
        for name, s in SETTINGS.items()
    )


@pytest.mark.parametrize("flag", ["--version", "--help"])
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
        ("stray", "not a flag"),
    ],
)
def test_a_bad_setting_is_named_with_its_remedy(argument, remedy):
    (problem,) = problems(*BASE, argument)
    assert problem.startswith(argument.partition("=")[0])
    assert remedy in problem


def test_switches_that_cannot_apply_may_be_set_to_false():
    assert not parse_config(BASE, {"DYN_ENABLE_RL": "false", "DYN_ROUTE_TO_ENCODER": "0"}).enable_rl


def test_problems_show_no_password_and_no_control_character():
    text = "\n".join(problems("--grpc-endpoint=http://u:secret@h:1", DYN_NAMESPACE="a\x1b[2Jb"))
    assert "secret" not in text
    assert r"DYN_NAMESPACE: cannot use 'a\x1b[2Jb'" in text
