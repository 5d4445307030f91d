"""Real processes on loopback: Dynamo's frontend, sidecars (ours or Rust) and fake engines."""

import itertools
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import distributions, version
from pathlib import Path
from typing import ClassVar

import httpx

from sidecar.cli import fake_engine
from sidecar.fake_engine import write_toy_model
from sidecar.tools.up.commands import FRONTEND_VARIABLES, loopback_variables
from tests.support.command_lines import chosen_transport, flags
from tests.support.forking import Fork
from tests.support.grammars import with_xgrammar_of
from tests.support.metrics import metric_in
from tests.support.ports import free_port
from tests.support.waiting import wait_until

# `make test-versions` names the Python of an installed copy, and the frontend's own runtime.
PYTHON = os.environ.get("TEST_PYTHON", sys.executable)
FRONTEND_PATH = os.environ.get("TEST_FRONTEND_PATH", os.environ.get("PYTHONPATH", ""))
OURS = (PYTHON, "-m", "sidecar")
RUST = (
    sys.executable,
    "-c",
    "import sys; from dynamo._core import backend; backend._run_trtllm_sidecar(sys.argv[1:])",
)
# The workers' runtime, which holds the Rust sidecar too.
ON_NIGHTLY = "dev" in version("ai-dynamo-runtime")
# The nightly's Rust sidecar registers its engine's block size, and ours by default this one.
SAME_BLOCKS = {"tokens_per_block": 16}
NIGHTLY_FRONTEND = any(
    "dev" in found.version
    for found in distributions(name="ai-dynamo-runtime", path=FRONTEND_PATH.split(os.pathsep))
)
# A preexec_fn could do the same, but is unsafe once the parent has threads.
_DIES_WITH_US = ("setpriv", "--pdeathsig", "KILL") if shutil.which("setpriv") else ()
VERIFIED = {"DYN_SIDECAR_VERIFY_MODEL": "true"}
NO_SEARCH = dict.fromkeys(
    ("DYN_TOOL_CALL_PARSER", "DYN_REASONING_PARSER", "DYN_DEFAULT_THINKING_MODE"), "none"
)
http = httpx.Client(trust_env=False, timeout=60, headers={"connection": "close"})


def status_of(url):
    try:
        return http.get(url, timeout=5).status_code
    except httpx.TransportError:
        return None


class Process:
    def __init__(self, command, variables, log_path):
        self.command, self.variables, self.log_path = list(command), variables, log_path
        self.start()

    def start(self):
        with open(self.log_path, "ab") as log:
            self.popen = subprocess.Popen(
                [*_DIES_WITH_US, *map(str, self.command)],
                env=self.variables,
                cwd=self.log_path.parent,
                stdout=log,
                stderr=log,
            )

    @property
    def log(self):
        """Without a line that is still being written."""
        has_ended = self.popen.poll() is not None
        text = self.log_path.read_text(errors="replace")
        return text if has_ended else text[: text.rfind("\n") + 1]

    def wait_for_log(self, text, count=1, timeout=60):
        def logged():
            alive = self.popen.poll() is None
            assert self.log.count(text) >= count or alive, f"exited:\n{self.log}"
            return self.log.count(text) >= count

        wait_until(logged, f"{text!r} in {self.log_path}", timeout)

    @property
    def state_changes(self):
        """A sidecar's. Only its log has them all, also across a restart."""
        return re.findall(r": now (\w+): ", self.log)

    def wait_until_it_serves(self, times=1, timeout=60):
        self.wait_for_log(": now serving: ", times, timeout)

    def signal(self, number=signal.SIGTERM):
        self.popen.send_signal(number)

    def freeze(self):
        """Returns once every thread has stopped, which is a moment after the signal."""

        def states():
            threads = Path(f"/proc/{self.popen.pid}/task").iterdir()
            return {(path / "stat").read_text().rpartition(") ")[2][0] for path in threads}

        self.signal(signal.SIGSTOP)
        wait_until(lambda: states() == {"T"}, "the process to stop")

    def exit_code(self, timeout=60):
        return self.popen.wait(timeout)

    def kill(self):
        self.popen.kill()
        self.popen.wait()


class Engine(Process):
    def __init__(self, options, variables, log_path):
        self.port = options.pop("port", None) or free_port()
        self.address = f"127.0.0.1:{self.port}"
        admin_port = free_port()
        self.admin_url = f"http://127.0.0.1:{admin_port}"
        arguments = flags(port=self.port, admin_port=admin_port, **options)
        super().__init__(arguments, variables, log_path)

    def start(self):
        self.popen = Fork(fake_engine.main, [self.command], self.variables, self.log_path)

    def wait_ready(self):
        def ready():
            assert self.popen.poll() is None, self.log
            return status_of(f"{self.admin_url}/state") == 200

        wait_until(ready, "the engine", 150)
        return self

    def get(self, route):
        return http.get(f"{self.admin_url}/{route}").json()

    def post(self, route, **body):
        http.post(f"{self.admin_url}/{route}", json=body).raise_for_status()

    def inject(self, kind, **fields):
        self.post("faults", kind=kind, **fields)

    @contextmanager
    def wedged(self):
        """Its requests stay open, however long the block takes."""
        self.post("condition", wedged=True)
        try:
            yield
        finally:
            self.post("condition")

    @property
    def state(self):
        return self.get("state")

    @property
    def calls(self):
        return self.get("requests")

    @property
    def last_request(self):
        return self.calls[-1]["request"]

    def wait_idle(self):
        wait_until(lambda: not self.state["open_requests"], "the engine to be idle")


class Client:
    def __init__(self, url, model):
        self.url = url
        self.model = model

    @cached_property
    def client(self):
        # Here, since each test process would otherwise pay for it.
        import openai

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="unused", max_retries=0, timeout=60)

    def post(self, route="completions", headers=None, **body):
        return http.post(
            f"{self.url}/v1/{route}", json={"model": self.model, **body}, headers=headers
        )

    def complete(self, prompt, **options):
        return self.client.completions.create(model=self.model, prompt=prompt, **options)

    def chat(self, content, **options):
        messages = [{"role": "user", "content": content}]
        return self.client.chat.completions.create(model=self.model, messages=messages, **options)

    def answers(self):
        try:
            return self.post(prompt=[10], max_tokens=1).status_code == 200
        except httpx.TransportError:
            return False


class Frontend(Process, Client):
    def __init__(self, options, variables, log_path, model):
        self.port = free_port()
        Client.__init__(self, f"http://127.0.0.1:{self.port}", model)
        command = [PYTHON, "-m", "sidecar.tools.up.frontend"]
        super().__init__([*command, *flags(http_port=self.port, **options)], variables, log_path)

    def raw_chat(self, headers=None, **options):
        """A socket on which a streamed chat was requested, for a test to read, neglect or close."""
        messages = [{"role": "user", "content": "w20"}]
        body = json.dumps({"model": self.model, "messages": messages, "stream": True, **options})
        fields = {
            "content-type": "application/json",
            "content-length": len(body),
            **(headers or {}),
        }
        head = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
        client = socket.create_connection(("127.0.0.1", self.port), timeout=60)
        client.sendall(f"POST /v1/chat/completions HTTP/1.0\r\n{head}\r\n{body}".encode())
        return client

    def wait_for_workers(self, engines):
        """Until a request of this frontend has reached each engine."""
        before = [engine.wait_ready().state["calls"] for engine in engines]

        def all_reached():
            reached = (e.state["calls"] > n for e, n in zip(engines, before, strict=True))
            return self.answers() and all(reached)

        wait_until(all_reached, f"every worker; see the logs in {self.log_path.parent}", 45)
        return self

    def wait_listening(self):
        wait_until(lambda: status_of(f"{self.url}/v1/models"), "the frontend")
        return self

    def wait_ready(self):
        wait_until(self.answers, f"an answer; see the logs in {self.log_path.parent}", 45)
        return self


@dataclass
class Worker:
    engine: Engine
    sidecar: Process
    system_url: str
    probe_url: str

    def probe(self, path):
        return status_of(f"{self.probe_url}{path}")

    @property
    def status(self):
        return http.get(f"{self.probe_url}/status").json()

    def wait_for_state(self, state, timeout=30):
        return self.wait_for_status(lambda status: status["state"] == state, state, timeout)

    def wait_for_reason(self, text, timeout=30):
        return self.wait_for_status(lambda status: text in status["reason"], repr(text), timeout)

    def wait_for_status(self, condition, what="its status", timeout=30):
        def reached():
            assert self.sidecar.popen.poll() is None, self.sidecar.log
            with suppress(httpx.TransportError):
                return condition(status := self.status) and status
            return None

        return wait_until(reached, f"{what}; see {self.sidecar.log_path}", timeout)

    @property
    def name(self):
        return self.wait_for_status(lambda status: status["worker_id_hex"])["worker_id_hex"]

    @property
    def state_changes(self):
        return self.sidecar.state_changes

    def metric(self, name, **labels):
        return metric_in(http.get(f"{self.system_url}/metrics").text, name, **labels)

    def handoffs(self, outcome):
        return self.metric("sidecar_handoffs_total", outcome=outcome)


class Stack:
    """Start parts in any order; leaving the `with` block kills them all."""

    defaults: ClassVar = {}

    def __init__(self, folder, model=None, **variables):
        self.folder = folder
        self.model = model or str(write_toy_model(folder / "toy"))
        # In a pod, a sidecar would otherwise call that cluster's API server.
        left_out = ("DYN_", "KUBERNETES_", "OTEL_")
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(left_out)}
        self.variables = {
            **inherited,
            **chosen_transport(),
            **self.defaults,
            **loopback_variables(folder / "discovery"),
            "HF_ASSETS_CACHE": str(folder / "assets"),
            "DYN_LOG": "warn,sidecar=info",
            "DYN_SDK_DISABLE_ANSI_LOGGING": "1",
            # Under a shell's RUST_BACKTRACE, the first error that Dynamo logs would load 55 MB of
            # symbols, which looks like a leak. A panic still has its backtrace.
            "RUST_LIB_BACKTRACE": "0",
            "DYN_GRACEFUL_SHUTDOWN_GRACE_PERIOD_SECS": "0.5",
            **variables,
        }
        self.processes = []
        self._numbers = itertools.count()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()

    def _log_path(self, name):
        return self.folder / f"{next(self._numbers)}-{name}.log"

    def _keep(self, process):
        self.processes.append(process)
        return process

    def process(self, name):
        (found,) = (p for p in self.processes if p.log_path.stem.endswith(f"-{name}"))
        return found

    def run(self, name, command, **variables):
        return self._keep(Process(command, {**self.variables, **variables}, self._log_path(name)))

    def command(self, *arguments, **variables):
        """Runs one of our commands to its end."""
        options = {"capture_output": True, "text": True, "timeout": 60}
        return subprocess.run([*OURS, *arguments], env=self.variables | variables, **options)

    def cards(self):
        """The model cards in discovery."""
        found = []
        for path in (self.folder / "discovery").glob("v1/mdc/*"):
            with suppress(OSError, ValueError):
                found.append(json.loads(path.read_text()))
        return found

    def wait_for_card(self):
        return wait_until(self.cards, "a model card")[0]

    def engine(self, **options):
        options = {"model": self.model, **options}
        line = options.get("generation", "1.4")
        variables = with_xgrammar_of(line, self.variables)
        return self._keep(Engine(options, variables, self._log_path("engine")))

    def sidecar(self, engine, program=OURS, variables=None, **options):
        address = getattr(engine, "address", engine)
        arguments = flags(**{"grpc_endpoint": address, "model_path": self.model, **options})
        variables = dict(variables or {})
        # A search takes a further process, so only the tests that verify the model have one.
        if (
            program is OURS
            and (self.variables | variables).get("DYN_SIDECAR_VERIFY_MODEL") == "false"
        ):
            variables = (
                NO_SEARCH | {k: v for k, v in self.variables.items() if k in NO_SEARCH} | variables
            )
        if "grpc_retry_interval_secs" not in options and program is not RUST:
            arguments.append("--grpc-retry-interval-secs=0.1")
        return self.run("sidecar", [*program, *arguments], **variables)

    def worker(self, role="agg", program=OURS, sidecar=None, variables=None, **engine_options):
        """An engine and its sidecar, which serves Dynamo's /metrics."""
        engine = self.engine(**{"transceiver": "python", **engine_options})
        port = free_port()
        variables = {"DYN_SYSTEM_PORT": str(port), **(variables or {})}
        probe_port = free_port()
        probes = {"probe_port": probe_port} if program is not RUST else {}
        options = {"disaggregation_mode": role, **probes, **(sidecar or {})}
        process = self.sidecar(options.pop("grpc_endpoint", engine), program, variables, **options)
        return Worker(engine, process, f"http://127.0.0.1:{port}", f"http://127.0.0.1:{probe_port}")

    def frontend(self, variables=None, model=None, **options):
        merged = {**self.variables, "PYTHONPATH": FRONTEND_PATH, **(variables or {})}
        merged = FRONTEND_VARIABLES | {"DYN_TOKEN_IDS_AS_BYTES": "0"} | merged
        log_path = self._log_path("frontend")
        return self._keep(Frontend(options, merged, log_path, model or self.model))


def words(tokens):
    """The text of scripted tokens."""
    return " ".join(f"w{token}" for token in tokens)
