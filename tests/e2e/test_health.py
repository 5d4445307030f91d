"""Faults of the engine, the sidecar and the frontend, with a second worker standing by."""

import json
import os
import signal
from contextlib import suppress

import httpx
import pytest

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


def test_a_hung_runtime_fails_liveness_until_its_log_is_read(stack):
    # Dynamo logs each request, and its threads hang once the pipe is full.
    os.mkfifo(pipe := stack.folder / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    into_pipe = ("sh", "-c", f'exec "$@" > {pipe} 2>&1', "-", *OURS)
    worker = stack.worker(program=into_pipe, variables={"DYN_LOG": "info"})
    frontend = stack.frontend().wait_ready()
    body = {"model": frontend.model, "prompt": [10], "max_tokens": 1}

    def hangs():
        try:
            http.post(f"{frontend.url}/v1/completions", json=body, timeout=2)
        except httpx.TimeoutException:
            return True
        return False

    wait_until(hangs, "the pipe to fill", 90)
    wait_until(lambda: worker.probe("/live") != 200, "liveness to fail", 15)
    assert worker.probe("/ready") != 200

    def read_and_check():
        with suppress(BlockingIOError):
            os.read(reader, 1 << 20)
        return worker.probe("/ready") == 200 and frontend.answers()

    wait_until(read_and_check, "the worker to recover")
    os.close(reader)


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
