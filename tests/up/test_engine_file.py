import subprocess

import pytest
import yaml

from sidecar.worker.config import ConfigError, parse_config
from sidecar.worker.config.engine_defaults import write_engine_file
from tests.support.stack import OURS

USUAL = ["--grpc-endpoint=127.0.0.1:1", "--model-path=m", "--extra-engine-args=engine.yaml"]


@pytest.fixture
def write(tmp_path, monkeypatch):
    def written(text, *flags, to="out.yaml"):
        (tmp_path / "engine.yaml").write_text(text)
        config = write_engine_file(parse_config([*USUAL, *flags], {}), tmp_path / to)
        values = yaml.safe_load((tmp_path / to).read_text())
        assert config.engine_args.values == values
        return values

    monkeypatch.chdir(tmp_path)
    return written


def test_the_file_has_the_users_settings_and_all_that_the_flags_need(write, tmp_path):
    role_file = "kv_cache_config:\r\n  dtype: fp8\r\nstream_interval: 9\r\n"
    (tmp_path / "decode.yaml").write_text(role_file, encoding="utf-16")
    values = write(
        "stream_interval: 2\nkv_cache_config: {tokens_per_block: 64}",
        "--override-engine-args=@decode.yaml",
        "--disaggregation-mode=decode",
        "--publish-kv-events",
        "--context-length=32768",
    )
    assert values == {
        "max_seq_len": 32768,
        "enable_chunked_prefill": True,
        "guided_decoding_backend": "xgrammar",
        "cache_transceiver_config": {"backend": "NIXL"},
        "stream_interval": 9,
        "kv_cache_config": {
            "dtype": "fp8",
            "tokens_per_block": 64,
            "use_kv_cache_manager_v2": True,
            "enable_block_reuse": True,
            "kv_events_config": {
                "enable_kv_cache_events": True,
                "endpoint": "tcp://127.0.0.1:5557",
                "replay_endpoint": "tcp://127.0.0.1:6557",
            },
        },
    }


@pytest.mark.parametrize(("text", "size"), [("", 16), ("pipeline_parallel_size: 2", 8)])
def test_tensor_parallelism_fills_the_gpus(write, text, size):
    values = write(text, "--gpus-per-node=8", "--engine-nodes=2")
    assert (values["tensor_parallel_size"], values["gpus_per_node"]) == (size, 8)


@pytest.mark.parametrize(
    ("text", "flag", "complaint"),
    [
        ("tensor_parallel_size: 8", "--gpus-per-node=4", "size 8, but the engine has 4 GPUs"),
        ("pipeline_parallel_size: 3", "--gpus-per-node=4", "size 3, but the engine has 4 GPUs"),
        ("pipeline_parallel_size: two", "--gpus-per-node=4", "use a whole number"),
        ("max_seq_len: 99", "--context-length=4096", "make them equal"),
        ("cache_transceiver_config: {backend: }", "--disaggregation-mode=decode", "role decode"),
    ],
)
def test_a_setting_that_defeats_a_flag_is_refused(write, text, flag, complaint):
    with pytest.raises(ConfigError, match=complaint):
        write(text, flag)


def test_the_users_own_files_are_never_overwritten(write, tmp_path):
    (tmp_path / "role.yaml").write_text("# mine")
    for name in ("engine.yaml", "role.yaml"):
        with pytest.raises(ConfigError, match="overwrite"):
            write("# mine", "--override-engine-args=@role.yaml", to=name)
        assert (tmp_path / name).read_text() == "# mine"


def test_a_missing_file_of_overrides_is_named(write):
    with pytest.raises(ConfigError, match=r"gone\.yaml: cannot read"):
        write("", "--override-engine-args=@gone.yaml")


@pytest.mark.integration
def test_the_command_says_why_it_cannot_write(tmp_path):
    (tmp_path / "engine.yaml").touch()
    command = [*OURS, *USUAL, "--context-length=64", "--write-engine-args=no/folder.yaml"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert (done.returncode, "writable folder" in done.stderr) == (2, True)
