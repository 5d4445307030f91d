"""Stands in for `trtllm-serve`: refuses what that refuses, records the call, and runs the fake.

STAND_IN_VERSION is 1.3 or 1.4, and STAND_IN_RECORDS a folder. It shares no code with `up`.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

import yaml

KNOWN_KEYS = {
    "backend",
    "cache_transceiver_config",
    "enable_attention_dp",
    "enable_chunked_prefill",
    "enable_iter_perf_stats",
    "gpus_per_node",
    "guided_decoding_backend",
    "kv_cache_config",
    "max_num_tokens",
    "max_seq_len",
    "disable_overlap_scheduler",
    "stream_interval",
    "return_perf_metrics",
    "tensor_parallel_size",
}
# As an MPI rank does, it leaves the process group and outlasts a polite request to stop.
STUBBORN_RANK = """import os, signal, time
os.setpgid(0, 0)
signal.signal(signal.SIGTERM, signal.SIG_IGN)
time.sleep(300)"""


def read_arguments(recent):
    parser = argparse.ArgumentParser(prog="trtllm-serve", allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--grpc", action="store_true", required=True)
    parser.add_argument("--grpc-protocol", choices=["openengine"], required=True)
    parser.add_argument("--host", choices=["127.0.0.1"], required=True)
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--max_seq_len", type=int, default=0)
    parser.add_argument("--enable_chunked_prefill", action="store_true")
    parser.add_argument("--served_model_name")
    parser.add_argument("--tp_size", type=int, default=1)
    parser.add_argument("--config", type=Path)
    if recent:
        metrics_port = os.environ.get("STAND_IN_METRICS_PORT", 8001)
        parser.add_argument("--openengine-enable-load-metrics", action="store_true")
        parser.add_argument("--openengine-metrics-port", type=int, default=metrics_port)
    return parser.parse_args(sys.argv[1 + (sys.argv[1] == "serve") :])


def fake_flags(arguments, config, recent):
    yield f"--generation={'1.4' if recent else '1.3'}"
    yield f"--port={arguments.port}"
    yield f"--max-seq-len={config.get('max_seq_len', arguments.max_seq_len)}"
    yield f"--served-model-name={arguments.served_model_name or arguments.model}"
    tp_size = config.get("tensor_parallel_size", arguments.tp_size)
    yield f"--dp-size={tp_size if config.get('enable_attention_dp') else 1}"
    if config.get("enable_chunked_prefill", arguments.enable_chunked_prefill):
        yield "--chunked-prefill"
    if config.get("enable_iter_perf_stats"):
        yield "--iteration-stats"
    if "max_num_tokens" in config:
        yield f"--max-num-tokens={config['max_num_tokens']}"
    if backend := config.get("guided_decoding_backend"):
        yield from [f"--guided-backend={backend}"] * bool(os.environ.get("STAND_IN_GUIDES"))
    yield "--step-ms=10"
    if source := os.environ.get("STAND_IN_SOURCE"):
        yield from (f"--source={source}", f"--model={arguments.model}")
    if admin_port := os.environ.get("STAND_IN_ADMIN_PORT"):
        yield f"--admin-port={admin_port}"
    yield f"--vocab-size={os.environ.get('STAND_IN_VOCAB_SIZE', 1024)}"
    yield f"--prefill-ms-per-token={os.environ.get('STAND_IN_PREFILL_MS', 0)}"
    if config.get("cache_transceiver_config", {}).get("backend"):
        yield "--transceiver=python"
    cache = config.get("kv_cache_config", {})
    if "max_tokens" in cache:
        yield f"--kv-blocks={cache['max_tokens'] // 32}"
    if (events := cache.get("kv_events_config", {})).get("enable_kv_cache_events"):
        assert cache["use_kv_cache_manager_v2"] is cache["enable_block_reuse"] is True
        assert recent or os.environ["TLLM_KV_CACHE_MANAGER_V2_BACKEND"] == "python"
        yield f"--kv-events-endpoint={events['endpoint']}"
        yield f"--kv-replay-endpoint={events['replay_endpoint']}"
        if follower := os.environ.get("STAND_IN_FOLLOWER"):
            yield f"--follower-port={follower.rpartition(':')[2]}"
    if recent and arguments.openengine_enable_load_metrics:
        yield "--load-metrics"
    if recent and config.get("return_perf_metrics"):
        yield f"--metrics-port={arguments.openengine_metrics_port}"


def main():
    recent = os.environ.get("STAND_IN_VERSION", "1.4") == "1.4"
    arguments = read_arguments(recent)
    config = yaml.safe_load(arguments.config.read_text()) if arguments.config else {}
    assert set(config) <= KNOWN_KEYS, f"unknown keys {set(config) - KNOWN_KEYS}"
    flags = list(fake_flags(arguments, config, recent))
    if folder := os.environ.get("STAND_IN_RECORDS"):
        subprocess.Popen([sys.executable, "-c", STUBBORN_RANK])
        record = {
            "config": config,
            "gpus": os.environ.get("CUDA_VISIBLE_DEVICES"),
            "pid": os.getpid(),
        }
        Path(folder, f"{arguments.port}.json").write_text(json.dumps(record))
    os.execv(sys.executable, [sys.executable, "-m", "sidecar", "fake-engine", *flags])


if __name__ == "__main__":
    main()
