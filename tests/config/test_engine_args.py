import json

import pytest

from sidecar.worker.config import ConfigError, engine_args, parse_config
from sidecar.worker.engine_settings import config_warnings

CLEAN = "kv:\n  size: 0\n  reuse: false\n  share: 0.00001\n"
VALUES = {"kv": {"size": 0, "reuse": False, "share": 0.00001}}


@pytest.fixture
def load(tmp_path):
    def load(content):
        raw = content if isinstance(content, bytes) else content.encode()
        (path := tmp_path / "engine.yaml").write_bytes(raw)
        return engine_args.from_file(str(path)).values

    return load


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.encode("utf-16"),
        "# top\n---\n" + CLEAN.replace("\n", "  # why\n") + "...\n",
        "kv:\n  <<: &base {size: 5, reuse: false}\n  size: 0\n  share: 0.00001",
        '\ufeff{\n\t"kv": {"size": 0, "reuse": false, "share": 1e-5}\r\n}',
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(load, content):
    assert load(content) == VALUES


@pytest.mark.parametrize("content", ["", "\n# nothing\n", "---\n", "{}", "\ufeff"])
def test_an_empty_file_sets_nothing(load, content):
    assert load(content) == {}


ALIASES = "a0: &a0 1\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (CLEAN + "  size: 1\n", "line 5 repeats 'size' of line 2"),
        ('{"a": 1,\n"a": 2}', "line 2 repeats 'a'"),
        ("a: 1\n---\nb: 2\n", "line 2"),
        ("a:\n\tb: 1\n", "line 2"),
        ("a: 1\nb: *missing\n", "line 2"),
        ("a: 1\nb: !!python/name:os.system\n", "line 2"),
        ("a: 1\nb: \x00\n", "line 2"),
        (b"a: 1\nb: \xff\n", "line 2 is not UTF-8"),
        ("- a\n", "key: value"),
        ("a: &a [*a]", "nest more than"),
        pytest.param("[" * 5000, "nest more than", id="deep"),
        pytest.param(ALIASES, "fewer aliases", id="aliases"),
        pytest.param("#" * 2**20 + "\n", "more than 1048576 bytes", id="large"),
    ],
)
def test_a_doubtful_file_is_refused_with_its_line(load, content, named):
    with pytest.raises(ValueError, match=named):
        load(content)


def with_engine_args(values, *flags, model="org/model"):
    given = ["--grpc-endpoint=a:1", f"--model-path={model}", *flags]
    return parse_config([*given, f"--override-engine-args={json.dumps(values)}"], {})


def timeout(milliseconds):
    return {"cache_transceiver_config": {"kv_transfer_timeout_ms": milliseconds}}


@pytest.mark.parametrize(
    ("values", "name", "value", "flag"),
    [
        (timeout(3000), "kv_transfer_timeout_secs", 3, "--kv-transfer-timeout-secs=9"),
        (timeout(2500.0), "kv_transfer_timeout_secs", 2.5, "--kv-transfer-timeout-secs=9"),
        (timeout("3000"), "kv_transfer_timeout_secs", 3, "--kv-transfer-timeout-secs=9"),
        ({"revision": "v2"}, "revision", "v2", "--revision=v3"),
        ({"tokenizer": "org/other"}, "tokenizer", "org/other", "--tokenizer=org/third"),
    ],
)
def test_the_engines_config_sets_what_no_flag_does(values, name, value, flag):
    config = with_engine_args(values)
    assert (getattr(config, name), config.sources[name]) == (value, "engine config")
    assert not [text for text in config_warnings(config) if "differs" in text]
    overridden = with_engine_args(values, flag)
    assert getattr(overridden, name) != value
    assert f"{flag.partition('=')[0]} differs from" in " ".join(config_warnings(overridden))


def test_what_the_engines_config_leaves_open_or_cannot_mean_keeps_its_default(tmp_path):
    assert with_engine_args(timeout(None)).kv_transfer_timeout_secs == 60
    assert with_engine_args({"revision": "v2"}, model=tmp_path).revision is None


@pytest.mark.parametrize("values", [timeout(0), timeout("3s"), {"tokenizer": "/only/the/engines"}])
def test_a_value_there_that_we_cannot_use_is_named_with_the_flag_that_replaces_it(values):
    with pytest.raises(ConfigError, match=r"in the engine's config: .*, or pass --"):
        with_engine_args(values)
