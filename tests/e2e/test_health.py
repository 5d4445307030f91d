"""Faults of the engine, the sidecar and the frontend, with a second worker standing by."""

import json
import os
import signal
from contextlib import suppress

import httpx
import pytest

from tests.support.ports import free_port
from tests.support.stack import OURS, http, status_of
from tests.support.traffic import assert_whole_answer, open_streams, steady_load
from tests.support.waiting import wait_until

QUICK = {
    "engine_freeze_timeout_secs": 2,
    "engine_progress_timeout_secs": 3,
    "engine_stuck_timeout_secs": 0.5,
}


def start_two(stack, sidecar=None, **engine):
    workers = [stack.worker(sidecar=sidecar, **{"step_ms": 10, **engine}) for _ in range(2)]
    engines = [worker.engine for worker in workers]
    return *workers, stack.frontend(migration_limit=2).wait_for_workers(engines)


def instances(stack):
    return len(list((stack.folder / "discovery").glob("v1/instances/dynamo*generate*")))


def restart(engine):
    engine.kill()
    engine.start()


FAULTS = {
    "killed": (lambda e: e.kill(), lambda e: e.start(), "cannot be reached", 200),
    "crashed": (lambda e: e.post("condition", crash=True), restart, "reports not ready", 503),
    "frozen": (
        lambda e: e.signal(signal.SIGSTOP),
        lambda e: e.signal(signal.SIGCONT),
        "has not answered for 2 s",
        503,
    ),
    "wedged": (
        lambda e: e.post("condition", wedged=True),
        lambda e: e.post("condition"),
        "has made no token",
        503,
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_streams_migrate_and_the_worker_leaves_and_returns(stack, name):
    break_engine, mend_engine, reason, engine_liveness = FAULTS[name]
    # Generation A keeps listening after a fatal error.
    victim, other, frontend = start_two(stack, QUICK, generation="1.3")
    with open_streams(frontend, [victim.engine, other.engine], tokens=150):
        break_engine(victim.engine)
        assert reason in victim.wait_for_state("withdrawn")["reason"]
    wait_until(lambda: instances(stack) == 1 and victim.probe("/engine/live") == engine_liveness)
    assert (victim.probe("/ready"), victim.probe("/live")) == (503, 200)
    assert status_of(f"{victim.system_url}/live") == 200

    mend_engine(victim.engine)
    status = victim.wait_for_state("serving")
    assert status["engine"]["instance_id"] == victim.engine.state["instance_id"]
    frontend.wait_for_workers([victim.engine])
    victim.engine.wait_idle()
    wait_until(lambda: (victim.probe("/ready"), victim.probe("/engine/live")) == (200, 200))
    assert victim.state_changes == ["serving", "withdrawn", "serving"]
    assert other.state_changes == ["serving"]


def test_a_busy_engine_a_long_prefill_and_one_stalled_stream_are_not_faults(stack):
    patience = {"engine_progress_timeout_secs": 3, "engine_min_prefill_rate": 200}
    worker = stack.worker(sidecar=patience, step_ms=10, prefill_ms_per_token=1.5, max_batch_size=2)
    frontend = stack.frontend().wait_ready()
    assert_whole_answer(frontend, prompt=[11] * 3000)
    # With both slots taken, the engine's own probe cannot run.
    with open_streams(frontend, [worker.engine], tokens=450):
        pass
    worker.engine.inject("stall", after_tokens=1, seconds=4.5)
    assert_whole_answer(frontend)
    assert worker.state_changes == ["serving"]


@pytest.mark.parametrize(
    ("code", "times"),
    [("CANCELLED", 4), ("RESOURCE_EXHAUSTED", 2), ("INTERNAL", 2), ("UNAVAILABLE", 4)],
)
def test_failed_health_calls_do_not_withdraw_a_worker_whose_tokens_flow(stack, code, times):
    worker = stack.worker(step_ms=10)
    frontend = stack.frontend().wait_ready()
    with steady_load(frontend, clients=2):
        worker.engine.inject("health_status", code=code, message=code, times=times)
        wait_until(lambda: not worker.engine.state["waiting_health_faults"])
    assert worker.state_changes == ["serving"]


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


def test_a_restart_with_another_window_registers_again(stack):
    first, second, frontend = start_two(stack)
    for worker in (first, second):
        taints = f"{worker.system_url}/engine/update/model_taints"
        http.post(taints, json={"taints": ["slow"]}).raise_for_status()
        worker.engine.kill()
        worker.engine.command.append("--max-seq-len=8000")
        worker.engine.start()
        worker.wait_for_status(lambda s: s["settings"]["context_length"]["value"] == 8000)
    for worker in (first, second):
        setting = worker.wait_for_state("serving")["settings"]["context_length"]
        assert setting == {"value": 8000, "source": "engine"}
    frontend.wait_for_workers([first.engine, second.engine])
    cards = [card["card_json"]["runtime_config"] for card in stack.cards()]
    assert [(card["context_length"], card["taints"]) for card in cards] == [(8000, ["slow"])] * 2
    assert_whole_answer(frontend, prompt=[11] * 6000)


def test_an_engine_that_returns_unusable_is_waited_out(stack):
    worker = stack.worker()
    worker.wait_for_state("serving")
    for window in (0, 4096):
        worker.engine.command.append(f"--max-seq-len={window}")
        restart(worker.engine)
        worker.sidecar.wait_for_log("cannot rejoin: the engine reports no context length")
    worker.sidecar.wait_for_log("now serving", count=2)


def test_a_killed_sidecar_loses_no_stream_and_leaves_no_engine_request(stack):
    victim, other, frontend = start_two(stack)
    with open_streams(frontend, [victim.engine, other.engine], tokens=150):
        victim.sidecar.kill()
    assert victim.engine.calls[-1]["outcome"] == "cancelled"
    victim.sidecar.start()
    frontend.wait_for_workers([victim.engine])


def test_a_restarted_frontend_finds_both_workers_and_nothing_is_left_running(stack):
    *workers, frontend = start_two(stack)
    engines = [worker.engine for worker in workers]
    with frontend.raw_chat(max_tokens=4000), frontend.raw_chat(max_tokens=4000):
        wait_until(lambda: all(engine.state["running"] for engine in engines))
        frontend.kill()
    for worker in workers:
        worker.engine.wait_idle()
        wait_until(lambda worker=worker: worker.status["open_requests"] == 0)
    frontend.start()
    frontend.wait_for_workers(engines)


def test_before_the_engine_exists_it_is_live_and_stops_at_once(stack):
    system, probe = free_port(), free_port()
    variables = {"DYN_SYSTEM_PORT": str(system), "DYN_GRACEFUL_SHUTDOWN_GRACE_PERIOD_SECS": "3600"}
    sidecar = stack.sidecar(f"127.0.0.1:{free_port()}", variables=variables, probe_port=probe)
    sidecar.wait_for_log("waiting for the engine")
    assert status_of(f"http://127.0.0.1:{system}/live") == 200
    expected = {"live": 200, "ready": 503, "engine/live": 200, "engine/ready": 503, "other": 404}
    assert {path: status_of(f"http://127.0.0.1:{probe}/{path}") for path in expected} == expected
    sidecar.signal()
    assert sidecar.exit_code() == 0


@pytest.mark.parametrize("role", ["agg", "prefill", "decode"])
def test_the_canary_runs_whole_and_notices_a_failure(stack, role):
    variables = {"DYN_HEALTH_CHECK_ENABLED": "true", "DYN_CANARY_WAIT_TIME": "1"}
    worker = stack.worker(role, variables=variables)
    engine = worker.engine.wait_ready()
    wait_until(lambda: engine.calls and status_of(f"{worker.system_url}/live") == 200)
    assert "request_type" not in engine.last_request["extra"]
    assert (engine.last_request["stopping"], engine.state["sessions"]["issued"]) == (
        {"max_tokens": 1, "include_stop_in_output": True},
        0,
    )
    assert "DYN_HEALTH_CHECK_ENABLED makes /live" in worker.sidecar.log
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
        lines = map(json.loads, worker.sidecar.log.rpartition("\n")[0].splitlines())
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
