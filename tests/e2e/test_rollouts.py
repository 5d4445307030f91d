"""Drains and rolling restarts. Migration is off unless a test says otherwise.

tests/health/test_shutdown.py has the steps of a drain and their times.
"""

import signal
import subprocess

import pytest
import yaml

from tests.support.host import ROOT
from tests.support.stack import RUST, VERIFIED, http
from tests.support.tiers import exhaustive_but
from tests.support.traffic import assert_whole_answer, open_streams, steady_load
from tests.support.waiting import wait_until


def start(stack, roles, frontend=None, **options):
    workers = [stack.worker(role, **options) for role in roles]
    engines = [worker.engine for worker in workers]
    return workers, stack.frontend(**frontend or {}).wait_for_workers(engines)


def test_at_the_deadline_streams_migrate(stack):
    workers, frontend = start(
        stack, ["agg"] * 2, {"migration_limit": 1}, sidecar={"drain_timeout_secs": 0.2}, step_ms=10
    )
    workers[0].engine.inject("stall", after_tokens=5)
    with open_streams(frontend, [workers[0].engine], tokens=50):
        workers[0].sidecar.signal()
    assert workers[0].sidecar.exit_code() == 0
    workers[0].engine.wait_idle()


def test_a_client_that_never_reads_does_not_hold_up_the_exit(stack):
    (worker,), frontend = start(
        stack, ["agg"], sidecar={"drain_timeout_secs": 1}, max_seq_len=10**5
    )
    with frontend.raw_chat(max_tokens=90000, logprobs=True, top_logprobs=20):
        wait_until(lambda: worker.status["open_requests"])
        worker.sidecar.signal()
        assert worker.sidecar.exit_code() == 0
    assert "Traceback" not in worker.sidecar.log


def with_tls(stack):
    key, certificate = stack.folder / "key.pem", stack.folder / "certificate.pem"
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"]
    command += ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"]
    subprocess.run([*command, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    files = {"KEY": key, "CERT": certificate, "CA_CERT": certificate}
    stack.variables |= {f"DYN_TCP_TLS_{name}_PATH": str(path) for name, path in files.items()}


@pytest.mark.parametrize("tls", exhaustive_but([False, True], False))
def test_the_drain_waits_for_a_reader_that_has_paused(stack, tls):
    if tls:
        with_tls(stack)
    (worker,), frontend = start(stack, ["agg"], max_seq_len=10**5, stream_interval=100)
    worker.engine.inject("stall", after_tokens=1, seconds=1)
    options = {"logprobs": True, "top_logprobs": 20, "stream_options": {"include_usage": True}}
    # More than the sockets hold, in few enough chunks that Dynamo's queues take all the rest.
    with frontend.raw_chat(max_tokens=12000, **options) as client:
        client.recv(1)
        frontend.signal(signal.SIGSTOP)
        wait_until(lambda: not worker.status["open_requests"], "the last chunk", 90)
        worker.sidecar.signal()
        worker.sidecar.wait_for_log("waiting for clients to read the end of 1 answers")
        assert worker.status["state"] == "draining"
        frontend.signal(signal.SIGCONT)
        answer = client.makefile("rb").read()
    assert b'"completion_tokens":12000' in answer[-1000:]
    assert worker.sidecar.exit_code() == 0


def test_a_second_signal_exits_at_once(stack):
    worker = stack.worker(sidecar={"drain_grace_secs": 3600})
    worker.wait_for_state("serving")
    worker.sidecar.signal()
    worker.wait_for_state("draining")
    worker.sidecar.signal(signal.SIGINT)
    assert worker.sidecar.exit_code() == 130


def replace_as_kubernetes_does(worker, frontend):
    """The engine's preStop hook, then the engine, then the sidecar; then a new pod."""
    assert http.post(f"{worker.probe_url}/drain").json() == {"state": "drained"}
    assert worker.engine.state["open_requests"] == worker.engine.state["sessions"]["held"] == 0
    worker.engine.signal()
    assert (worker.engine.exit_code(), worker.sidecar.exit_code()) == (0, 0)
    worker.sidecar.start()
    worker.engine.start()
    worker.engine.wait_ready()
    wait_until(lambda: worker.engine.state["calls"], "traffic on the new worker")


@pytest.mark.parametrize("topology", exhaustive_but(["agg", "disagg"], "agg"))
def test_a_rolling_restart_under_load_completes_every_request(stack, topology):
    roles = (["agg"] if topology == "agg" else ["prefill", "decode"]) * 2
    drain = {"prefill_drain_secs": 2, "drain_grace_secs": 1}
    workers, frontend = start(stack, roles, sidecar=drain, step_ms=10)
    with steady_load(frontend) as done:
        for worker in workers:
            replace_as_kubernetes_does(worker, frontend)
    assert len(done) > 20


@pytest.mark.parametrize("router", exhaustive_but(["kv", "round-robin"], "kv"))
def test_a_versions_last_decode_worker_drains_while_a_request_is_in_prefill(stack, router):
    def version(suffix):
        variables = {"DYN_NAMESPACE_WORKER_SUFFIX": suffix}
        return [
            stack.worker(role, sidecar={"drain_grace_secs": 2}, variables=variables)
            for role in ("prefill", "decode")
        ]

    prefill, decode, *new = *version("old"), *version("new")
    frontend = stack.frontend({"DYN_NAMESPACE_PREFIX": "dynamo"}, router_mode=router)
    for worker in (prefill, decode, *new):
        worker.wait_for_state("serving")
    frontend.wait_for_workers([worker.engine for worker in (prefill, decode, *new)])
    prefill.engine.inject("stall", after_tokens=0, seconds=5)
    with steady_load(frontend, clients=3):
        wait_until(lambda: prefill.status["open_requests"])
        decode.sidecar.signal()
        assert decode.sidecar.exit_code() == 0
    prefill.wait_for_state("serving")


@pytest.mark.parametrize("topology", exhaustive_but(["agg", "disagg"], "agg"))
@pytest.mark.exhaustive
def test_rust_sidecars_are_replaced_one_by_one_under_load(stack, topology):
    roles = ["agg"] * 2 if topology == "agg" else ["prefill", "decode"]
    # The Rust sidecar cuts what is open when its grace period ends. And as it leaves discovery, the
    # frontend fails a request that is just then on its way there, unless that can migrate.
    drain = {"DYN_GRACEFUL_SHUTDOWN_GRACE_PERIOD_SECS": "2", "DYN_PREFILL_DRAIN_TIMEOUT_S": "1"}
    old_workers, frontend = start(
        stack, roles, {"migration_limit": 1}, program=RUST, variables=drain, step_ms=10
    )
    with steady_load(frontend) as done:
        for role, old in zip(roles, old_workers, strict=True):
            new = stack.worker(role, variables=VERIFIED, step_ms=10).engine.wait_ready()
            wait_until(lambda new=new: new.state["calls"], "traffic on our sidecar")
            old.sidecar.signal()
            old.sidecar.exit_code()
    assert len(done) > 20
    assert_whole_answer(frontend)


@pytest.mark.exhaustive
def test_with_the_manifests_setting_a_stopping_frontend_lets_a_long_stream_finish(stack):
    manifest = yaml.safe_load((ROOT / "deploy/kubernetes/bases/common/frontend.yaml").read_text())
    pod = manifest["spec"]["template"]["spec"]
    name = "DYN_HTTP_GRACEFUL_SHUTDOWN_TIMEOUT_SECS"
    (seconds,) = (entry["value"] for entry in pod["containers"][0]["env"] if entry["name"] == name)
    assert int(seconds) < pod["terminationGracePeriodSeconds"]
    stack.worker(step_ms=100)
    frontend = stack.frontend({name: seconds}).wait_ready()
    stream = frontend.complete([10], max_tokens=75, stream=True)
    next(stream)
    frontend.signal()
    assert [chunk.choices[0].finish_reason for chunk in stream if chunk.choices][-1] == "length"
