"""The frontend, the sidecar and a real model on the CPU, all on loopback."""

import argparse
import json
import os
import shlex
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

from sidecar.launch.loopback import free_port, loopback_variables
from sidecar.launch.processes import ProcessDied, ProcessGroup

_QUESTION = "What is the capital of France?"
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def _start(
    group: ProcessGroup, model: str, roles: list[str], http_port: int, state_folder: Path
) -> None:
    variables = {
        **loopback_variables(state_folder),
        "DYN_LOG": os.environ.get("DYN_LOG", "error,sidecar=info"),
        "DYN_GRACEFUL_SHUTDOWN_GRACE_PERIOD_SECS": "0",
        "DYN_PREFILL_DRAIN_TIMEOUT_S": "0",
        "TRANSFORMERS_VERBOSITY": "error",
        "HF_HUB_DISABLE_PROGRESS_BARS": "0",
    }
    sidecar = [sys.executable, "-m", "sidecar"]
    for role in roles:
        port, prefix = free_port(), "" if role == "agg" else f"{role} "
        engine = ["fake-engine", "--source=cpu", f"--model={model}", f"--port={port}"]
        group.start(f"{prefix}engine", [*sidecar, *engine, "--transceiver=python"], variables)
        worker = [f"--grpc-endpoint=127.0.0.1:{port}", f"--model-path={model}"]
        group.start(
            f"{prefix}sidecar", [*sidecar, *worker, f"--disaggregation-mode={role}"], variables
        )
    frontend = [sys.executable, "-m", "sidecar.launch.frontend", f"--http-port={http_port}"]
    group.start("frontend", frontend, variables)


def _lists_a_model(url: str) -> bool:
    try:
        with _direct.open(f"{url}/v1/models", timeout=2) as reply:
            return bool(json.load(reply)["data"])
    except OSError:
        return False


def _ask(url: str, model: str) -> None:
    messages = [{"role": "user", "content": _QUESTION}]
    body = {"model": model, "messages": messages, "temperature": 0, "max_tokens": 32}
    request = urllib.request.Request(
        f"{url}/v1/chat/completions",
        json.dumps({**body, "stream": True}).encode(),
        {"content-type": "application/json"},
    )
    print(f"\n> {_QUESTION}", flush=True)
    with _direct.open(request, timeout=120) as reply:
        for line in reply:
            if line.startswith(b"data: {"):
                for choice in json.loads(line.removeprefix(b"data: ")).get("choices", ()):
                    print(choice["delta"].get("content") or "", end="", flush=True)
    curl = ["curl", request.full_url, "-H", "content-type: application/json", "-d"]
    print(f"\n\nAsk it yourself:\n  {shlex.join([*curl, json.dumps(body)])}\n")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--http-port", type=int, default=8000, help="another is taken if busy")
    parser.add_argument("--disagg", action="store_true", help="separate prefill and decode")
    arguments = parser.parse_args()
    roles = ["prefill", "decode"] if arguments.disagg else ["agg"]
    http_port = free_port(arguments.http_port)
    url = f"http://127.0.0.1:{http_port}"
    try:
        with tempfile.TemporaryDirectory() as state_folder, ProcessGroup() as group:
            print(f"Loading {arguments.model}; the first run downloads it.", flush=True)
            _start(group, arguments.model, roles, http_port, Path(state_folder))
            while not _lists_a_model(url):
                group.check()
                time.sleep(0.25)
            _ask(url, arguments.model)
            print(f"Serving at {url}. Press Ctrl-C to stop.", flush=True)
            while True:
                group.check()
                time.sleep(0.25)
    except KeyboardInterrupt:
        print("Stopped.")
        return 0
    except (ProcessDied, OSError) as error:
        print(f"The demo failed: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
