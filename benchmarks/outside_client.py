"""One run of NVIDIA's aiperf, as a check on our own client."""

import json

from tests.support.ports import free_port

REQUESTS, CONCURRENCY, OUTPUT_TOKENS = 256, 64, 128


def run(program, bench, stack):
    bench.engine.post("pace", step_ms=20)
    folder = stack.folder / f"aiperf-{len(stack.processes)}"
    options = {
        "model": bench.frontend.model,
        "tokenizer": bench.frontend.model,
        "url": bench.frontend.url,
        "endpoint-type": "chat",
        "concurrency": CONCURRENCY,
        "request-count": REQUESTS,
        "isl": 512,
        "osl": OUTPUT_TOKENS,
        "random-seed": 1,
        "artifact-dir": folder,
        "ui": "none",
    }
    flags = [f"--{name}={value}" for name, value in options.items()]
    switches = [
        "--streaming",
        "--use-server-token-count",
        "--no-gpu-telemetry",
        "--no-server-metrics",
    ]
    # With HF_HUB_OFFLINE, aiperf cannot read a tokenizer from a folder.
    no_hub = {"HF_HUB_OFFLINE": "", "HF_ENDPOINT": f"http://127.0.0.1:{free_port()}"}
    process = stack.run("aiperf", [program, "profile", *flags, *switches], **no_hub)
    if process.exit_code(600):
        raise AssertionError(f"aiperf failed:\n{process.log[-3000:]}")
    results = json.loads((folder / "profile_export_aiperf.json").read_text())
    arrived = results["request_count"]["avg"], results["output_sequence_length"]["min"]
    if arrived != (REQUESTS, OUTPUT_TOKENS):
        raise AssertionError(f"aiperf got (requests, fewest tokens) {arrived}")
    return {
        "aiperf_tokens_per_second": results["output_token_throughput"]["avg"],
        "aiperf_first_token_p50": results["time_to_first_token"]["p50"],
        "aiperf_inter_token_p99": results["inter_token_latency"]["p99"],
    }
