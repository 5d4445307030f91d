"""`up` with a file for each role, and its warnings of likely slips."""

from dataclasses import replace

import pytest
import yaml

from sidecar import cli
from sidecar.cli.up import read_launch
from sidecar.tools.up.commands import FOLDER
from sidecar.tools.up.preflight import Preflight
from sidecar.worker.config import ConfigError, parse_config
from sidecar.worker.config.engine_defaults import likely_slips

PREFILL = """tensor_parallel_size: 2
max_seq_len: 8232
max_num_tokens: 16896
disable_overlap_scheduler: true
cuda_graph_config: null
cache_transceiver_config: {backend: DEFAULT, max_tokens_in_buffer: 8448}
"""
DECODE = """tensor_parallel_size: 4
moe_expert_parallel_size: 4
enable_attention_dp: true
max_seq_len: 9256
stream_interval: 20
cuda_graph_config: {enable_padding: true, batch_sizes: [1, 2, 4]}
"""
PAIR = ["--prefill-engine-args=p.yaml", "--decode-engine-args=d.yaml"]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    (tmp_path / "p.yaml").write_text(PREFILL)
    (tmp_path / "d.yaml").write_text(DECODE)
    (tmp_path / "all.yaml").write_text("stream_interval: 5\nrevision: v2\ntokenizer: org/other")


def plan_of(*flags, model="org/model"):
    return Preflight(read_launch([model, "--dry-run", *flags])).plan(FOLDER)


def test_each_role_gets_its_own_file_overrides_gpus_and_ports():
    plan = plan_of(
        *PAIR,
        "--prefill-workers=2",
        "--kv-routing",
        "--extra-engine-args=all.yaml",
        '--override-engine-args={"max_batch_size": 8}',
        '--decode-override-engine-args={"max_batch_size": 64}',
    )
    assert ["".join(worker.gpus) for worker in plan.workers] == ["01", "23", "4567"]
    ports = [port for worker in plan.workers for port in worker.ports()]
    assert sorted(ports) == list(range(20000, 20028))
    keys = "max_seq_len", "stream_interval", "max_batch_size"
    written = [[yaml.safe_load(text)[key] for key in keys] for text in plan.files().values()]
    assert written == [[8232, 5, 8], [8232, 5, 8], [9256, 20, 64]]


def test_the_files_revision_tokenizer_and_timeout_reach_the_sidecar(tmp_path):
    def sidecar(**model):
        timeout = '{"cache_transceiver_config": {"kv_transfer_timeout_ms": 90500}}'
        flags = "--extra-engine-args=all.yaml", f"--decode-override-engine-args={timeout}"
        plan = replace(plan_of(*flags, **model), folder=tmp_path)
        for path, text in plan.files().items():
            path.write_text(text)
        config = parse_config(plan.commands()[-1].arguments[3:], {})
        return config.revision, config.tokenizer, config.kv_transfer_timeout_secs

    assert sidecar() == ("v2", "org/other", 90.5)
    (tmp_path / "config.json").write_text('{"max_position_embeddings": 4096}')
    assert sidecar(model=str(tmp_path)) == (None, "org/other", 90.5)


@pytest.mark.parametrize("flag", ["--extra-engine-args", "--prefill-engine-args"])
def test_a_repeated_flag_names_the_right_ones(capsys, flag):
    with pytest.raises(SystemExit, match="2"):
        cli.run("up", ["model", flag, "p.yaml", f"{flag}=d.yaml", "--dry-run"])
    assert "use --prefill-engine-args and --decode-engine-args" in capsys.readouterr().err


def test_a_revision_that_yaml_reads_as_a_number_is_refused(tmp_path, capsys):
    (tmp_path / "all.yaml").write_text("revision: 0123456")
    assert cli.run("up", ["model", "--extra-engine-args=all.yaml", "--dry-run"]) == 2
    assert "put it in quotes" in capsys.readouterr().err


def test_a_sidecar_too_refuses_two_files():
    flags = ["--extra-engine-args=p.yaml", "--extra-engine-args", "d.yaml"]
    with pytest.raises(ConfigError, match="--override-engine-args @FILE"):
        parse_config(["--grpc-endpoint=a:1", "--model-path=m", *flags], {})


def test_a_published_pair_draws_no_warning_and_a_swapped_one_does(capsys):
    assert cli.run("up", ["model", *PAIR, "--dry-run"]) == 0
    assert "warning" not in capsys.readouterr().err
    cli.run(
        "up", ["model", "--prefill-engine-args=d.yaml", "--decode-engine-args=p.yaml", "--dry-run"]
    )
    assert "max_seq_len is 8232 for decode and 9256 for prefill" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ("max_seq_length: 9", "did you mean max_seq_len?"),
        ("kv_cache_confg: {dtype: fp8}", "did you mean kv_cache_config?"),
        ("Max-Batch-Size: 9", "did you mean max_batch_size?"),
        ("kv_cache_config: {free_gpu_mem_fraction: 1}", "did you mean free_gpu_memory_fraction?"),
        ("kv_cache_config:\n  dtype:fp8", "kv_cache_config is a string"),
        ("kv_cache_config:\ntokens_per_block: 64", "belongs in the section kv_cache_config"),
    ],
)
def test_a_likely_slip_is_a_warning_and_the_key_still_passes(tmp_path, capsys, text, warning):
    (tmp_path / "slip.yaml").write_text(text)
    assert cli.run("up", ["model", "--extra-engine-args=slip.yaml", "--dry-run"]) == 0
    script, log = capsys.readouterr()
    (line,) = (line for line in log.splitlines() if "warning: in slip.yaml" in line)
    assert (warning in line, text.partition(":")[0] in script) == (True, True)


def test_keys_that_we_do_not_know_draw_no_warning():
    keys = "enable_min_latency nvfp4_gemm_config ray_placement_config iter_stats_max_iterations"
    assert list(likely_slips({**dict.fromkeys(keys.split()), 7: 1, "model_kwargs": {"a": 1}})) == []


@pytest.mark.parametrize("typed", ["--route-to-decoder", "--enable-r", "--probe-prt", "--relay"])
def test_a_suggestion_is_never_a_refused_flag(capsys, typed):
    assert cli.run("up", ["model", typed]) == 2
    refused = "--route-to-encoder", "--enable-rl", "--probe-port", "--probe-host", "--relay-only"
    message = capsys.readouterr().err
    assert ("no such flag" in message, [flag for flag in refused if flag in message]) == (True, [])


MTP = '{"speculative_config": {"decoding_type": "MTP", "num_nextn_predict_layers": 1}'


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([f"--override-engine-args={MTP}}}"], ["turns torch.compile off"]),
        ([f'--override-engine-args={MTP}, "guided_decoding_backend": null}}'], []),
        ([f"--override-engine-args={MTP.replace('MTP', 'NGram')}}}"], []),
        ([f"--prefill-override-engine-args={MTP}}}"], ["torch.compile", "broken constraint"]),
        (
            ['--prefill-override-engine-args={"guided_decoding_backend": null}'],
            ["differ in guided"],
        ),
    ],
)
def test_what_a_grammar_backend_costs_or_risks_is_said_in_a_line(capsys, flags, expected):
    assert cli.run("up", ["org/model", "--dry-run", *flags]) == 0
    warnings = [line for line in capsys.readouterr().err.splitlines() if "warning" in line]
    assert all(text in line for text, line in zip(expected, warnings, strict=True))


def test_a_flag_that_is_the_engines_is_sent_to_its_config(capsys):
    assert cli.run("up", ["model", "--max-batch-size=8"]) == 2
    assert "put max_batch_size into its config file" in capsys.readouterr().err


def test_a_recipes_decode_engine_keeps_its_cache_off_and_an_idle_key_is_named(capsys):
    decode = '{"kv_cache_config": {"enable_block_reuse": false}, "num_postprocess_workers": 8}'
    flags = "--disagg", "--kv-routing", f"--decode-override-engine-args={decode}", "--dry-run"
    assert cli.run("up", ["model", *flags]) == 0
    script, log = capsys.readouterr()
    assert script.count("enable_kv_cache_events: true") == 1
    assert "num_postprocess_workers does nothing" in log
