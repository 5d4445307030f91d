"""A pretend GPU host, for `up`."""

import json
import os
import sys
from contextlib import suppress
from pathlib import Path

from tests.support.ports import free_port
from tests.support.stack import OURS, http

ROOT = Path(__file__).parents[2]
STAND_IN = ROOT / "tests/support/stand_in_engine.py"


class Host:
    def __init__(self, stack):
        self.stack = stack
        self.bin, self.records, self.packages, self.temporary = folders = [
            stack.folder / name for name in ("bin", "records", "packages", "tmp")
        ]
        for folder in folders:
            folder.mkdir()
        (self.packages / "openengine").mkdir()
        self.install("trtllm-serve", STAND_IN.read_text(), sys.executable)
        self.install("nvidia-smi", 'for n in 0 1 2 3; do echo "GPU $n: Toy (UUID: GPU-$n)"; done')
        self.http_port, self.base_port = free_port(), free_port(32)
        self.url = f"http://127.0.0.1:{self.http_port}"
        stack.variables.pop("CUDA_VISIBLE_DEVICES", None)
        self.variables = {
            "PATH": f"{self.bin}:{Path(sys.executable).parent}:/usr/bin:/bin",
            "PYTHONPATH": os.pathsep.join([str(self.packages), os.environ.get("PYTHONPATH", "")]),
            "STAND_IN_RECORDS": str(self.records),
            "TMPDIR": str(self.temporary),
        }

    def install(self, name, text, interpreter="/bin/sh"):
        (self.bin / name).write_text(f"#!{interpreter}\n{text}\n")
        (self.bin / name).chmod(0o755)

    def start(self, *flags, program=(*OURS, "up"), **variables):
        ports = f"--http-port={self.http_port}", f"--base-port={self.base_port}"
        command = [*program, self.stack.model, "--served-model-name=toy", *ports, *flags]
        return self.stack.run("up", command, **{**self.variables, **variables})

    def serve(self, *flags, **options):
        (up := self.start(*flags, **options)).wait_for_log(f"Serving at {self.url}")
        return up

    def complete(self, **body):
        request = {"model": "toy", "prompt": [10], "max_tokens": 3, **body}
        return http.post(f"{self.url}/v1/completions", json=request)

    def engines(self):
        return [json.loads(path.read_text()) for path in sorted(self.records.iterdir())]

    def processes(self):
        """All that descend from `up`, known by a variable that they inherit."""
        mark, found = f"STAND_IN_RECORDS={self.records}\0".encode(), []
        for path in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                found += [int(path.name)] if mark in (path / "environ").read_bytes() else []
        return found
