"""Faults of the engine, the sidecar and the frontend, with a second worker standing by."""

import json
import os
import signal
import time
from contextlib import suppress

import pytest

from tests.support.metrics import metric_in
from tests.support.ports import free_port
from tests.support.stack import OURS, http, status_of
from tests.support.tiers import exhaustive_but
from tests.support.traffic import assert_whole_answer, open_streams
from tests.support.waiting import wait_until


def start_two(stack, sidecar=None, **engine):
    workers = [stack.worker(sidecar=sidecar, **{"step_ms": 10, **engine}) for _ in range(2)]
    engines = [worker.engine for worker in workers]
    return *workers, stack.frontend(migration_limit=2).wait_for_workers(engines)


def instances(stack):
    return len(list((stack.folder / "discovery").glob("v1/instances/dynamo*generate*")))


def test_the_streams_of_a_frozen_engine_migrate_and_its_worker_leaves_and_returns(stack):
    victim, other, frontend = start_two(stack, {"engine_freeze_timeout_secs": 2})
    with open_streams(frontend, [victim.engine, other.engine], tokens=150):
        victim.engine.freeze()
        victim.wait_for_state("withdrawn")
    wait_until(lambda: instances(stack) == 1)
    assert (victim.probe("/ready"), victim.probe("/live")) == (503, 200)
    assert status_of(f"{victim.system_url}/live") == 200
    victim.engine.signal(signal.SIGCONT)
    frontend.wait_for_workers([victim.engine])
    victim.engine.wait_idle()


@pytest.mark.parametrize("as_json", exhaustive_but(["0", "1"], "0"), ids=["text", "JSON"])
def test_a_log_that_nobody_reads_loses_lines_and_no_request(stack, as_json):
    os.mkfifo(pipe := stack.folder / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    into_pipe = ("sh", "-c", f'exec "$@" > {pipe} 2>&1', "-", *OURS)
    # Dynamo logs each request.
    variables = {"DYN_LOG": "info,sidecar=debug", "DYN_LOGGING_JSONL": as_json}
    worker = stack.worker(program=into_pipe, variables=variables)
    frontend = stack.frontend().wait_ready()
    writer = os.open(pipe, os.O_WRONLY | os.O_NONBLOCK)
    with suppress(BlockingIOError):
        while True:
            os.write(writer, b"x" * 1023 + b"\n")
    for _ in range(50):
        assert_whole_answer(frontend)
    assert frontend.post(prompt=[10], prompt_logprobs=101).status_code == 400
    assert worker.probe("/ready") == 200

    def tells_of_the_loss():
        frontend.post(prompt=[10], prompt_logprobs=101)
        return b"were lost while nothing read this log" in os.read(reader, 1 << 21)

    wait_until(tells_of_the_loss, "a line about the lost ones")
    os.close(reader)
    os.close(writer)


@pytest.mark.exhaustive
def test_requests_whose_clients_left_while_the_sidecar_was_frozen_never_start(stack):
    worker = stack.worker()
    frontend = stack.frontend().wait_ready()
    calls = worker.engine.state["calls"]
    worker.sidecar.freeze()

    def gauge(name):
        return metric_in(http.get(f"{frontend.url}/metrics").text, f"dynamo_frontend_{name}")

    clients = [frontend.raw_chat(max_tokens=1000) for _ in range(40)]
    wait_until(lambda: gauge("inflight_requests") == 40, "the requests to be on their way")
    for client in clients:
        client.close()
    wait_until(lambda: gauge("disconnected_clients") == 40, "the frontend to notice")
    # The length of the pause is part of the fault.
    time.sleep(2)
    worker.sidecar.signal(signal.SIGCONT)
    assert_whole_answer(frontend)
    wait_until(lambda: not gauge("inflight_requests"), "the requests to end")
    assert worker.engine.state["calls"] == calls + 1


def test_the_frontend_takes_the_new_window_of_an_engine_that_has_restarted(stack):
    worker = stack.worker()
    frontend = stack.frontend().wait_ready()
    worker.engine.kill()
    worker.engine.command.append("--max-seq-len=8000")
    worker.engine.start()
    wait_until(lambda: frontend.post(prompt=[11] * 6000, max_tokens=1).is_success)


def test_a_killed_sidecar_loses_no_stream_and_a_killed_frontend_leaves_none_running(stack):
    victim, other, frontend = start_two(stack)
    with open_streams(frontend, [victim.engine, other.engine], tokens=150):
        victim.sidecar.kill()
    assert victim.engine.calls[-1]["outcome"] == "cancelled"
    with frontend.raw_chat(max_tokens=4000):
        wait_until(lambda: other.engine.state["running"])
        frontend.kill()
    other.engine.wait_idle()
    wait_until(lambda: other.status["open_requests"] == 0)


def test_before_the_engine_exists_it_is_live_and_stops_at_once(stack):
    system, probe = free_port(), free_port()
    variables = {"DYN_SYSTEM_PORT": str(system), "DYN_GRACEFUL_SHUTDOWN_GRACE_PERIOD_SECS": "3600"}
    sidecar = stack.sidecar(f"127.0.0.1:{free_port()}", variables=variables, probe_port=probe)
    wait_until(lambda: status_of(f"http://127.0.0.1:{system}/live") == 200, "liveness")
    assert status_of(f"http://127.0.0.1:{probe}/ready") == 503
    sidecar.signal()
    assert sidecar.exit_code() == 0


@pytest.mark.parametrize("role", exhaustive_but(["agg", "prefill", "decode"], "prefill"))
def test_the_canary_runs_whole_and_notices_a_failure(stack, role):
    variables = {"DYN_HEALTH_CHECK_ENABLED": "true", "DYN_CANARY_WAIT_TIME": "1"}
    worker = stack.worker(role, variables=variables, dp_size=2)
    engine = worker.engine.wait_ready()
    wait_until(lambda: engine.calls and status_of(f"{worker.system_url}/live") == 200)
    # Unsalted, its prompt could end an engine with several ranks.
    assert engine.last_request["kv"]["cache_salt"]
    assert "request_type" not in engine.last_request["extra"]
    assert (engine.last_request["stopping"], engine.state["sessions"]["issued"]) == (
        {"max_tokens": 1, "include_stop_in_output": True},
        0,
    )
    assert "DYN_HEALTH_CHECK_ENABLED" in str(worker.status["warnings"])
    engine.inject("error", times=100)
    wait_until(lambda: status_of(f"{worker.system_url}/live") == 503)
    assert worker.probe("/live") == 200


def test_logs_are_json_quiet_when_healthy_and_limited_when_not(stack):
    variables = {
        "DYN_LOGGING_JSONL": "1",
        "DYN_LOG": "info",
        "DYN_SYSTEM_USE_ENDPOINT_HEALTH_STATUS": '["generate"]',
        "HF_TOKEN": "hf_secret",
    }
    worker = stack.worker(variables=variables)
    frontend = stack.frontend().wait_ready()
    assert "hf_secret" not in json.dumps(worker.wait_for_state("serving"))

    def ours():
        lines = map(json.loads, worker.sidecar.log.splitlines())
        return [
            line["message"] for line in lines if line.get("log.target", "").startswith("sidecar")
        ]

    before = ours()
    assert any("DYN_SYSTEM_USE_ENDPOINT_HEALTH_STATUS makes" in line for line in before)
    assert_whole_answer(frontend)
    worker.engine.inject("error", times=20, message="bad\nline")
    for _ in range(20):
        assert not frontend.answers()
    first, *rest = ours()[len(before) :]
    assert worker.engine.calls[-20]["request"]["request_id"] in first
    assert (first.endswith(r"bad\nline"), len(rest) < 10) == (True, True)
