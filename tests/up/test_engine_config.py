import json
import re

import pytest
import yaml

from sidecar import cli
from sidecar.cli.up import read_launch
from sidecar.tools.up.commands import FOLDER
from sidecar.tools.up.preflight import Preflight
from sidecar.worker.config import ConfigError
from sidecar.worker.config.engine_args import EVENTS
from sidecar.worker.config.engine_defaults import EngineConfig

EVERYTHING = ("--disagg", "--kv-routing", "--publish-metrics")
CLEAN = """\
backend: pytorch
enable_iter_perf_stats: false
guided_decoding_backend: null
kv_cache_config:
  event_buffer_max_size: 0
  free_gpu_memory_fraction: 0.5
  enable_partial_reuse: false
  kv_events_config:
    buffer_steps: 5
"""
ANCHORED = CLEAN.replace("buffer_steps: 5", "<<: &shared {buffer_steps: 5}")


@pytest.fixture
def launch_with(tmp_path):
    def launch(text, *flags):
        (path := tmp_path / "mine.yaml").write_bytes(text.encode())
        return read_launch(["model", f"--extra-engine-args={path}", "--dry-run", *flags])

    return launch


def written(launch):
    plan = Preflight(launch).plan(FOLDER)
    return [yaml.safe_load(text) for text in plan.files().values()]


def test_the_users_values_survive_with_zero_false_and_null(launch_with):
    overrides = '--override-engine-args={"kv_cache_config": {"free_gpu_memory_fraction": 0}}'
    launch = launch_with(CLEAN, *EVERYTHING, overrides)
    prefill, decode = written(launch)
    assert prefill == {
        "max_seq_len": 4096,
        "backend": "pytorch",
        "guided_decoding_backend": None,
        "return_perf_metrics": True,
        "enable_iter_perf_stats": False,
        "cache_transceiver_config": {"backend": "NIXL"},
        "kv_cache_config": {
            "event_buffer_max_size": 0,
            "free_gpu_memory_fraction": 0,
            "enable_partial_reuse": False,
            "use_kv_cache_manager_v2": True,
            "enable_block_reuse": True,
            "kv_events_config": {
                "enable_kv_cache_events": True,
                "endpoint": "tcp://127.0.0.1:20004",
                "replay_endpoint": "tcp://127.0.0.1:20005",
                "buffer_steps": 5,
            },
        },
    }
    assert decode["cache_transceiver_config"] == {"backend": "NIXL"}
    assert {
        "max_seq_len = 4096 (the model's own, up to 131072)",
        "return_perf_metrics = true (default for --publish-metrics)",
        f"enable_iter_perf_stats = false ({launch.config.extra_engine_args})",
        "kv_cache_config.free_gpu_memory_fraction = 0 (overrides)",
    } <= set(EngineConfig(launch.config, launch.engine_needs(launch.roles[0])).describe())


@pytest.mark.parametrize(
    ("flag", "has_stats"),
    [("--publish-kv-events", False), ("--kv-routing", False), ("--publish-metrics", True)],
)
def test_only_metrics_turn_on_iteration_statistics(launch_with, flag, has_stats):
    (config,) = written(launch_with("", flag))
    assert ("enable_iter_perf_stats" in config) is has_stats
    assert ("kv_cache_config" in config) is not has_stats


@pytest.mark.parametrize(
    ("saved", "clean"),
    [
        ("\ufeff" + CLEAN.replace("\n", "  # a note\r\n"), CLEAN),
        ("---\n" + ANCHORED, CLEAN),
        (json.dumps(yaml.safe_load(CLEAN), indent="\t"), CLEAN),
        ("", "{}"),
        ("# nothing yet\n", "{}"),
        ("kv_cache_config:\n  # enable_block_reuse: false\ncache_transceiver_config:\n", "{}"),
    ],
)
def test_a_file_as_people_save_it_equals_a_clean_one(launch_with, saved, clean):
    assert written(launch_with(saved, *EVERYTHING)) == written(launch_with(clean, *EVERYTHING))


@pytest.mark.parametrize(
    ("key", "value", "flags", "asker"),
    [
        ("kv_cache_config.enable_block_reuse", False, ["--kv-routing"], "--kv-routing"),
        ("kv_cache_config.use_kv_cache_manager_v2", 0, ["--publish-kv-events"], "--publish-kv-e"),
        (f"{EVENTS}.enable_kv_cache_events", False, ["--kv-routing"], "--kv-routing"),
        (f"{EVENTS}.publisher", "null", ["--kv-routing"], "--kv-routing"),
        (f"{EVENTS}.endpoint", "tcp://*:5557", ["--kv-routing", "--workers=2"], "2 workers"),
        ("kv_cache_config", "none", ["--kv-routing"], "--kv-routing"),
        ("pipeline_parallel_size", 2, ["--kv-routing"], "--kv-routing"),
        ("return_perf_metrics", False, ["--publish-metrics"], "--publish-metrics"),
        ("cache_transceiver_config.backend", None, ["--disagg"], "--disagg"),
        ("max_seq_len", 8192, ["--context-length=4096"], "--context-length 4096"),
        ("max_seq_len", "8k", [], "the engine"),
        ("max_beam_width", 2, [], "the sidecar"),
        ("skip_tokenizer_init", True, [], "the sidecar"),
        ("cache_transceiver_config.enable_pipelined_transfer", True, ["--disagg"], "the sidecar"),
        ("perf_metrics_output_dir", "metrics", ["--disagg"], "2 workers on one host"),
        ("tensor_parallel_size", 2, ["--tp-size=4"], "--tp-size 4"),
    ],
)
def test_a_value_that_defeats_a_request_names_both(launch_with, key, value, flags, asker):
    nested = value
    for part in reversed(key.split(".")):
        nested = {part: nested}
    with pytest.raises(ConfigError) as caught:
        written(launch := launch_with(json.dumps(nested), *flags))
    (problem,) = caught.value.problems
    file = launch.config.extra_engine_args
    assert problem.startswith(f"{key} is {json.dumps(value)} in {file}, which {asker}")


def test_engine_and_sidecar_agree_on_window_and_name(launch_with):
    text = "max_seq_len: 777"
    launch = launch_with(text, "--disagg", "--served-model-name=n", "--grpc-connections", "2")
    commands = {c.name: set(c.arguments) for c in Preflight(launch).plan(FOLDER).commands()}
    assert {"--max_seq_len=777", "--served_model_name=n"} <= commands["decode-0 engine"]
    ours = {"--context-length=777", "--served-model-name=n"}
    assert {*ours, "--grpc-connections", "2"} <= commands["decode-0 sidecar"]


@pytest.mark.parametrize(
    ("text", "chunked"),
    [
        ("max_seq_len: 32768", True),
        ("max_num_tokens: 2048", True),
        ("max_seq_len: 32768\nmax_num_tokens: 32768", None),
        ("max_seq_len: 32768\nenable_chunked_prefill: false", False),
    ],
)
def test_a_prompt_that_fits_the_window_fits_the_engine(launch_with, text, chunked):
    assert written(launch_with(text))[0].get("enable_chunked_prefill") is chunked


def test_secrets_are_not_logged(launch_with):
    text = "a: {hf_token: s3cret, url: 'redis://u:s3cret@h', more: [{api_key: s3cret}]}"
    launch = launch_with(text + "\nmax_num_tokens: 9")
    lines = "\n".join(EngineConfig(launch.config, launch.engine_needs(launch.roles[0])).describe())
    assert "s3cret" not in lines
    assert "max_num_tokens = 9" in lines


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--override-engine-args=a: 1\nb: 2\na: 3", "line 3 repeats 'a' of line 1"),
        ("--override-engine-args=a: 1\nb: [2024-13-45]", "line 2 has an impossible value"),
        ('--override-engine-args={"kv_cache_config.dtype": "fp8"}', "nest it"),
        ("--launcher=srun --disagg", "a single worker"),
        ("--kv-ruting", "did you mean --kv-routing?"),
        ("--probe-port=1", "`up` sets --probe-port"),
        ("--base-port=65533", "use a lower --base-port"),
        ("--http-port=20001", "another --http-port"),
    ],
)
def test_a_mistake_is_refused_with_its_remedy(capsys, flag, message):
    assert cli.run("up", ["model", "--dry-run", *re.split(" (?=--)", flag)]) == 2
    assert message in capsys.readouterr().err


def test_a_revision_and_a_tokenizer_reach_the_engine_too(launch_with):
    (config,) = written(launch_with("", "--revision=v2", "--tokenizer=org/other"))
    assert (config["revision"], config["tokenizer"]) == ("v2", "org/other")
    with pytest.raises(ConfigError, match="--revision v2 cannot work with"):
        written(launch_with("revision: v1", "--revision=v2"))


def test_a_switch_that_a_flag_turns_off_stays_off_despite_its_variable(launch_with, monkeypatch):
    monkeypatch.setenv("DYN_TRTLLM_PUBLISH_KV_EVENTS", "true")
    plan = Preflight(launch_with("", "--publish-kv-events=false")).plan(FOLDER)
    (sidecar,) = (command for command in plan.commands() if "sidecar" in command.name)
    assert "--publish-kv-events=false" in sidecar.arguments
