"""`trtllm-sidecar status` on real fleets, broken in each way that it has a finding for."""

import json
import re
import shlex
import signal

import pytest

from sidecar.fake_engine import write_toy_model
from tests.support.kv import event_options
from tests.support.ports import free_port
from tests.support.services import start_etcd
from tests.support.stack import OURS, RUST, flags, http, status_of
from tests.support.traffic import steady_load
from tests.support.waiting import wait_until


def run(stack, *arguments):
    return stack.command("status", *arguments)


def survey(stack, **options):
    done = run(stack, "--json", *flags(**options))
    result = json.loads(done.stdout)
    assert (done.returncode, done.stderr) == (int(not result["ok"]), "")
    return result


def findings_in(result):
    return {(finding["kind"], *finding["workers"]): finding for finding in result["findings"]}


def name(worker, state="serving"):
    return worker.wait_for_state(state)["worker_id_hex"]


def rust_name(worker):
    url = f"{worker.system_url}/metrics"
    wait_until(lambda: status_of(url), "the Rust sidecar")
    return wait_until(lambda: re.search(r'worker_id="(\w+)"', http.get(url).text), "its id")[1]


def test_a_healthy_fleet_shows_each_workers_figures_in_every_namespace(stack):
    stack.variables |= start_etcd(stack)
    busy = stack.worker(
        sidecar={"namespace": "a"},
        variables={"DYN_NAMESPACE_WORKER_SUFFIX": "v2"},
        step_ms=10,
        load_metrics=True,
        kv_blocks=64,
        **event_options(1),
    )
    idle = stack.worker(sidecar={"namespace": "b", "served_model_name": "idle"})
    other = str(write_toy_model(stack.folder / "other"))
    rust = stack.worker(program=RUST, sidecar={"namespace": "c", "model_path": other}, model=other)
    frontend = stack.frontend().wait_ready()
    wait_until(lambda: len(http.get(f"{frontend.url}/v1/models").json()["data"]) == 3)
    for _ in range(20):
        frontend.complete([10] * 1000, max_tokens=1)
    with steady_load(frontend, tokens=100):
        result = survey(stack, frontend_url=f"{frontend.url}/v1/")
        table = run(stack, "--namespace=a")
    assert result["findings"] == []
    workers = {worker["worker_id_hex"]: worker for worker in result["workers"]}
    assert set(workers) == {name(busy), name(idle), rust_name(rust)}
    shown = workers[name(busy)]
    assert (shown["endpoint"], shown["role"]) == ("a-v2.backend.generate", "agg")
    assert (shown["engine_version"], shown["kv_event_ranks"]) == ("1.4.0rc4+fake", 1)
    assert min(shown["open_requests"], shown["tokens_per_second"], shown["kv_usage"]) > 0
    assert 0.8 < shown["cache_hit_rate"] < 1
    assert (shown["requests_per_second"] > 0, shown["error_share"]) == (True, 0)
    assert min(shown["first_token_secs"], shown["inter_token_secs"]) > 0.005
    assert workers[name(idle)]["open_requests"] == 0
    shown = workers[rust_name(rust)]
    assert (shown["state"], shown["model"], shown["context_length"]) == ("listed", other, 4096)

    rows = [line.split() for line in table.stdout.splitlines() if name(busy) in line]
    assert (rows[0][2], rows[0][5], rows[1][-1], table.returncode) == ("serving", "0%", "ok", 0)
    decimal = busy.status["worker_id_decimal"]
    assert int(decimal) == int(name(busy), 16) == busy.status["worker_id"]
    assert busy.metric("dynamo_component_requests_total", worker_id=name(busy))
    assert f"worker id {name(busy)}, which is {decimal} in decimal" in busy.sidecar.log


def test_conflicting_cards_name_the_worker_that_gets_no_traffic(stack):
    first = name(stack.worker())
    ours = stack.worker(sidecar={"context_length": 8192}, max_seq_len=8192)
    rust = stack.worker(program=RUST, max_seq_len=2048)
    ours.wait_for_reason("conflicts")
    wait_until(lambda: len(stack.cards()) == 2, "the Rust sidecar's card")
    lengths = {name(ours, "waiting"): 8192, rust_name(rust): 2048}
    findings = findings_in(survey(stack))
    assert set(findings) == {("card_conflict", worker) for worker in lengths}
    for worker, length in lengths.items():
        assert (
            f"the context length is {length} here" in findings["card_conflict", worker]["problem"]
        )
    assert first in findings["card_conflict", rust_name(rust)]["problem"]


@pytest.mark.exhaustive
def test_ranks_that_no_relay_covers_and_a_silent_relay_are_findings(stack):
    stack.variables |= start_etcd(stack)
    port = free_port()
    own = {"kv_events_local_only": True}
    leader = stack.worker(sidecar=own, follower_port=port, **event_options(2))
    uncovered = "kv_events", name(leader)
    assert set(findings_in(survey(stack))) == {uncovered}
    relay = stack.sidecar(f"127.0.0.1:{port}", relay_only=True)
    relay.wait_until_it_serves()
    result = survey(stack)
    assert (result["ok"], result["workers"][1]["leader_id_hex"]) == (True, name(leader))
    relay.signal(signal.SIGSTOP)
    silent = "no_answer", result["workers"][1]["worker_id_hex"]
    assert set(findings_in(survey(stack, namespace="dynamo"))) == {uncovered, silent}


@pytest.mark.exhaustive
def test_a_frontend_that_lacks_the_model_lost_kv_events_and_a_frozen_sidecar(stack):
    stack.variables |= start_etcd(stack)
    worker = stack.worker(**event_options(1))
    elsewhere = stack.frontend({"DYN_DISCOVERY_BACKEND": "mem"}).wait_listening()
    worker_name = name(worker)
    wait_until(lambda: worker.metric("sidecar_kv_source_connected"))
    worker.engine.post("kv", rank=0, connected=False)
    wait_until(lambda: not worker.metric("sidecar_kv_source_connected"))
    findings = findings_in(survey(stack, frontend_url=elsewhere.url))
    assert set(findings) == {("model_not_listed", worker_name), ("kv_events", worker_name)}

    worker.sidecar.signal(signal.SIGSTOP)
    result = survey(stack, frontend_url=f"127.0.0.1:{free_port()}")
    assert set(findings_in(result)) == {("no_answer", worker_name), ("frontend",)}
    assert result["workers"][0]["model"] == stack.model


def test_with_no_worker_it_says_where_it_looked_and_makes_no_folder(stack):
    done = run(stack, "--namespace=elsewhere")
    where = f"the folder {stack.folder}/discovery, Dynamo namespace elsewhere"
    assert f"no worker was found in {where}".replace(" ", "") in "".join(done.stdout.split())
    assert (done.returncode, (stack.folder / "discovery").exists()) == (1, False)


@pytest.mark.parametrize(
    ("fault", "problem"), [(signal.SIGKILL, "cannot be reached"), (signal.SIGSTOP, "no answer in")]
)
def test_a_dead_or_frozen_etcd_is_a_finding(stack, fault, problem):
    stack.variables |= start_etcd(stack)
    stack.process("etcd").signal(fault)
    result = survey(stack, timeout_secs=3)
    assert problem in findings_in(result)["discovery",]["problem"]
    assert stack.variables["ETCD_ENDPOINTS"].removeprefix("http://") in result["looked_in"]


def test_watch_follows_a_change_until_ctrl_c(stack):
    watch = stack.run("status", [*OURS, "status", "--watch"])
    watch.wait_for_log("no worker was found")
    watch.wait_for_log(name(stack.worker()))
    watch.signal(signal.SIGINT)
    assert (watch.exit_code(), "Traceback" in watch.log) == (130, False)


def test_watch_ends_quietly_when_its_reader_has_gone(stack):
    command = f"{shlex.join(OURS)} status --watch --json | head -1"
    pipeline = stack.run("status", ["sh", "-c", command])
    assert (pipeline.exit_code(), json.loads(pipeline.log)["ok"]) == (0, False)
