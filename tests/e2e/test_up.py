"""`up` and the scripts over it, with the fake engine and with a stand-in trtllm-serve."""

import json
import os
import re
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import product
from pathlib import Path

import pytest

from sidecar.fake_engine import scripted_tokens
from tests.support.host import ROOT, STAND_IN, Host
from tests.support.ports import free_port
from tests.support.real_model import MODEL, small_files
from tests.support.services import start_etcd
from tests.support.stack import VERIFIED, Client, http, status_of, words
from tests.support.tiers import exhaustive_but
from tests.support.waiting import wait_until

ANSWER = words(scripted_tokens([10], 3))
# Each script in launch/, with its workers.
TOPOLOGIES = {
    "agg": ["agg-0"],
    "agg_kv_router": ["agg-0", "agg-1"],
    "disagg": ["prefill-0", "decode-0"],
    "disagg_kv_router": ["prefill-0", "prefill-1", "decode-0"],
}


@pytest.fixture
def host(stack):
    yield (host := Host(stack))
    for pid in host.processes():
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def assert_all_gone(host, up, code):
    assert up.exit_code() == code, up.log
    assert host.processes() == []
    assert not list(host.temporary.glob("trtllm-sidecar-*"))


def metrics_of(up, worker):
    port = re.search(rf"{worker}: .*metrics (\d+)", up.log)[1]
    return http.get(f"http://127.0.0.1:{port}/metrics").text


@pytest.mark.parametrize(
    ("topology", "engine"),
    exhaustive_but(
        product(TOPOLOGIES, ["scripted", "trtllm"]),
        ("agg", "scripted"),
        ("disagg_kv_router", "trtllm"),
    ),
)
def test_each_topology_answers_at_once_and_leaves_nothing(host, topology, engine):
    up = host.serve(f"--engine={engine}", program=[ROOT / f"launch/{topology}.sh"])
    workers = TOPOLOGIES[topology]
    reply = host.complete()
    assert reply.is_success, up.log
    assert reply.json()["choices"][0]["text"].strip() == ANSWER
    assert re.findall(r"\[up\] ([\w-]+): .*gRPC", up.log) == workers
    assert errors_in(up.log) == []
    assert "max_seq_len = 131072 (the model's own" in up.log
    if "disagg" in topology:
        claimed = r'sidecar_handoffs_total.*outcome="claimed".* 2'  # with the first request
        wait_until(lambda: re.search(claimed, metrics_of(up, "decode-0")))
    if "kv" in topology:
        assert up.log.count("relaying KV events") == len(workers)
    if engine == "trtllm":
        assert [record["gpus"] for record in host.engines()] == list("012")[: len(workers)]
    up.signal(signal.SIGINT)
    assert_all_gone(host, up, 0)


def errors_in(log):
    """Dynamo's router may cancel its first query for a worker's KV blocks. Dynamo itself answers
    that query, and then logs a broken pipe."""
    errors = re.findall(r".*ERROR.*", log)
    cancelled = re.findall(r"cancellation received.*worker_kv_query_source", log)
    broken = [line for line in errors if re.search("writer task returned .*Broken pipe", line)]
    return [line for line in errors if line not in broken[: len(cancelled)]]


def listening_addresses(pids):
    sockets = set()
    for path in (path for pid in pids for path in Path(f"/proc/{pid}/fd").iterdir()):
        with suppress(OSError):
            sockets.add(os.readlink(path))
    for table in ("tcp", "tcp6"):
        for fields in map(str.split, Path(f"/proc/net/{table}").read_text().splitlines()):
            if fields[3] == "0A" and f"socket:[{fields[9]}]" in sockets:
                yield fields[1].partition(":")[0]


def test_every_listener_is_on_loopback_and_events_still_reach_the_router(host):
    def cached(prompt):
        usage = host.complete(prompt=prompt, max_tokens=1).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    host.serve("--engine=scripted", "--workers=2", "--kv-routing", "--publish-metrics")
    prompts = [[20 + number] * 500 for number in range(30)]
    assert not any(map(cached, prompts))
    # By chance, half would go to the other worker.
    assert sum(map(bool, map(cached, prompts))) > 27
    # 127.0.0.1 as the kernel writes it, also at the end of an IPv6 address.
    assert {address[-8:] for address in listening_addresses(host.processes())} == {"0100007F"}


def start_with_prefill_fault(host, **fault):
    """The decode engine starts only once the fault is in place, so `up` is sure to meet it."""
    admin, gate = free_port(), host.stack.folder / "gate"
    host.install(
        "trtllm-serve",
        f"""if [ "$CUDA_VISIBLE_DEVICES" = 0 ]; then export STAND_IN_ADMIN_PORT={admin}
        else until [ -e {gate} ]; do sleep 0.05; done; fi
        exec {sys.executable} {STAND_IN} "$@" """,
    )
    up = host.start("--disagg", "--trtllm-version=1.4", "--migration-limit=0")
    url = f"http://127.0.0.1:{admin}"
    wait_until(lambda: status_of(f"{url}/state"), "the prefill engine")
    http.post(f"{url}/faults", json=fault).raise_for_status()
    gate.touch()
    return up


def open_requests_of(up, worker):
    port = re.search(rf"{worker}: .*probes (\d+)", up.log)[1]
    return http.get(f"http://127.0.0.1:{port}/status").json()["open_requests"]


def test_a_listed_model_is_not_announced_while_it_answers_503(host):
    up = start_with_prefill_fault(host, kind="status", code="UNAVAILABLE", times=2)
    up.wait_for_log("Serving at")
    assert host.complete().is_success
    assert "first request failed" not in up.log
    assert not re.search(r"\[frontend\].*ERROR.*status=503", up.log)


def test_a_first_request_that_is_refused_is_a_warning_with_the_reason(host):
    up = start_with_prefill_fault(host, kind="status", code="INVALID_ARGUMENT", message="no luck")
    up.wait_for_log("Serving at")
    assert re.search(r"warning: the first request failed.*HTTP 400: .*no luck", up.log)


@pytest.mark.exhaustive
def test_a_first_request_that_hangs_does_not_hold_up_ctrl_c(host):
    up = start_with_prefill_fault(host, kind="stall", seconds=3600)
    up.wait_for_log("waiting for the answer to a first request")
    wait_until(lambda: open_requests_of(up, "prefill-0"), "the first request")
    up.signal(signal.SIGINT)
    up.wait_for_log("now draining")
    up.signal(signal.SIGINT)
    assert_all_gone(host, up, 0)
    assert "Serving at" not in up.log


def test_the_first_request_the_question_and_the_example_take_a_route_that_is_served(host):
    up = host.serve("--endpoint-types=completions", "--ask=w10")
    assert f"> w10\n {ANSWER}" in up.log
    assert f"curl {host.url}/v1/completions" in up.log
    assert "first request failed" not in up.log


def test_the_users_settings_reach_an_older_engine_and_its_events_flow(host):
    file = host.stack.folder / "mine.yaml"
    file.write_text("backend: pytorch\nenable_attention_dp: true\nmax_seq_len: 512\n")
    variables = {"STAND_IN_VERSION": "1.3", "CUDA_VISIBLE_DEVICES": "3,1"}
    flags = "--kv-routing", "--tp-size=2", f"--extra-engine-args={file}"
    up = host.serve(*flags, "--publish-metrics", **variables)
    (engine,) = host.engines()
    assert (engine["gpus"], engine["config"]["backend"]) == ("3,1", "pytorch")
    assert f'backend = "pytorch" ({file})' in up.log
    assert host.complete(prompt=[10] * 512).status_code == 400
    assert host.complete(prompt=[10] * 100).status_code == 200
    stored = r"sidecar_kv_stored_blocks_total\S+ [1-9]"
    wait_until(lambda: re.search(stored, metrics_of(up, "agg-0")))


@pytest.mark.exhaustive
def test_each_workers_engine_metrics_are_passed_on(host):
    up = host.serve("--workers=2", "--publish-metrics")
    wait_until(lambda: all("trtllm_" in metrics_of(up, f"agg-{n}") for n in (0, 1)))


def test_ctrl_c_lets_an_open_stream_finish_and_stops_in_order(host):
    up = host.serve("--disagg")
    body = {"model": "toy", "prompt": [10], "max_tokens": 300, "stream": True}
    with http.stream("POST", f"{host.url}/v1/completions", json=body) as reply:
        lines = reply.iter_lines()
        first = next(lines)
        up.signal(signal.SIGINT)
        events = [json.loads(line[6:]) for line in (first, *lines) if line.startswith("data: {")]
    text = "".join(event["choices"][0]["text"] for event in events)
    assert text.strip() == words(scripted_tokens([10], 300))
    assert_all_gone(host, up, 0)
    assert re.findall(r"\[up\] stopping .*?(\w+)\n", up.log) == [
        "sidecar",
        "sidecar",
        "frontend",
        "engine",
    ]


@pytest.mark.exhaustive
def test_ctrl_c_lets_a_request_in_prefill_finish(host):
    up = host.serve("--disagg", STAND_IN_PREFILL_MS="10")
    wait_until(lambda: not open_requests_of(up, "prefill-0"), "the first request to close")
    with ThreadPoolExecutor() as threads:
        reply = threads.submit(host.complete, prompt=[10] * 400)
        wait_until(lambda: open_requests_of(up, "prefill-0"))
        up.signal(signal.SIGINT)
        assert reply.result().json()["usage"]["completion_tokens"] == 3
    assert_all_gone(host, up, 0)


def test_an_engine_between_two_versions_gets_just_the_flags_that_it_has(host):
    flags = "--grpc-protocol --openengine-enable-load-metrics"
    host.install(
        "trtllm-serve", f'[ "$1" = serve ] && echo {flags} || echo "got $* $(env | grep ^TLLM)"'
    )
    assert_all_gone(host, up := host.start("--kv-routing", "--publish-metrics"), 1)
    assert re.search(r"got .*yaml --openengine-enable-load-metrics \n", up.log)
    assert "has no --openengine-metrics-port" in up.log


def test_a_second_ctrl_c_stops_at_once(host):
    up = host.serve("--drain-grace-secs=600")
    up.signal(signal.SIGINT)
    up.wait_for_log("now draining")
    up.signal(signal.SIGINT)
    assert_all_gone(host, up, 0)


def test_without_restarts_one_death_stops_all_and_is_named(host):
    up = host.serve("--workers=2", "--no-restart-engines")
    os.kill(host.engines()[1]["pid"], signal.SIGKILL)
    assert_all_gone(host, up, 1)
    assert "stopped, because agg-1 engine was killed by signal 9" in up.log


def test_a_dead_engine_starts_again_with_backoff_while_the_other_serves(host):
    up = host.serve("--workers=2")
    for deaths, pause in enumerate((1, 2), start=1):
        before = host.processes()
        os.kill(host.engines()[1]["pid"], signal.SIGKILL)
        up.wait_for_log(f"killed by signal 9; its log is above. It starts again in {pause} s")
        assert all(host.complete().is_success for _ in range(4))
        up.wait_for_log("now serving", count=2 + deaths)
        assert len(host.processes()) == len(before)
    up.signal(signal.SIGINT)
    assert_all_gone(host, up, 0)


@pytest.mark.exhaustive
def test_the_commands_that_it_prints_add_a_worker_to_its_etcd_and_show_both(host):
    def printed(title):
        return re.search(rf"{title}.*:\n  (.*)", up.log)[1]

    variables = start_etcd(host.stack)
    inherited = {"NATS_SERVER": f"nats://127.0.0.1:{free_port()}", "DYN_RESPONSE_PLANE": "quic"}
    up = host.serve(f"--etcd={variables['ETCD_ENDPOINTS']}", "--context-length=512", **inherited)
    command = f"exec env {printed('Add as many')} --base-port={free_port(32)}"
    second = host.stack.run("second", ["sh", "-c", command], **host.variables)
    second.wait_for_log("Serving through")
    status = host.stack.run("status", ["sh", "-c", printed("See the workers")], **host.variables)
    assert (status.exit_code(), status.log.count(" serving ")) == (0, 2), status.log
    assert ("[frontend]" in second.log, "our default" in up.log) == (False, False)
    second.signal()
    assert second.exit_code() == 0


def test_it_ignores_an_inherited_nats_server_and_has_anthropics_route_and_no_admin_one(host):
    up = host.serve(NATS_SERVER=f"nats://127.0.0.1:{free_port()}")
    body = {"model": "toy", "max_tokens": 3, "messages": [{"role": "user", "content": "w20"}]}
    reply = http.post(f"{host.url}/v1/messages", json=body)
    assert reply.json()["usage"]["output_tokens"] == 3
    assert status_of(f"{host.url}/busy_threshold") == 404
    command = re.search("See the workers:\n  (.*)", up.log)[1]
    variables = host.variables | {"NATS_SERVER": f"nats://127.0.0.1:{free_port()}"}
    status = host.stack.run("status", ["sh", "-c", command], **variables)
    assert (status.exit_code(), status.log.count(" serving ")) == (0, 1), status.log


def test_an_etcd_that_is_not_there_is_reported_at_once(host):
    assert_all_gone(host, up := host.start(f"--etcd=127.0.0.1:{free_port()}"), 2)
    assert "etcd cannot be reached" in up.log


def test_a_base_model_is_announced_with_completions(host):
    Path(host.stack.model, "tokenizer_config.json").write_text('{"eos_token": "</s>"}')
    up = host.serve("--ask=w10", **VERIFIED)
    assert "chat is off" in up.log
    assert f"> w10\n {ANSWER}" in up.log
    assert "first request failed" not in up.log


def test_the_frontends_own_warning_is_shown_when_it_cannot_load_the_model(host):
    Path(host.stack.model, "tokenizer_config.json").write_text('{"chat_template": "{% if"}')
    up = host.start()
    up.wait_for_log("waiting for the frontend to load the model")
    wait_until(
        lambda: re.search(r"\[frontend\].* WARN .*(template|formatter)", up.log), "its warning"
    )


def test_it_says_what_it_waits_for_and_nothing_outlives_its_own_kill(host):
    host.install("trtllm-serve", "echo loading; sleep 300 & wait")
    up = host.start("--trtllm-version=1.4")
    up.wait_for_log("waiting for agg-0: the engine")
    assert "[agg-0 engine] loading" in up.log
    up.kill()
    wait_until(lambda: not host.processes(), "every process to end")
    assert not list(host.temporary.glob("trtllm-sidecar-*"))


def test_all_that_the_host_lacks_is_reported_together(host):
    (host.packages / "openengine").rmdir()
    variables = {"STAND_IN_VERSION": "1.3", "TLLM_KV_CACHE_MANAGER_V2_BACKEND": "cpp"}
    with (
        socket.create_server(("127.0.0.1", host.http_port)),
        socket.create_server(("127.0.0.1", host.base_port + 5)),
    ):
        up = host.start("--kv-routing", "--workers=3", CUDA_VISIBLE_DEVICES="0,1,7", **variables)
        assert_all_gone(host, up, 2)
    for problem in (
        "needs 3 GPU(s), and there are 2",
        f"port {host.http_port} (Address already in use)",
        f"port {host.base_port + 5} is busy",
        "lacks the OpenEngine bindings",
        "BACKEND is 'cpp', which --kv-routing cannot",
    ):
        assert problem in up.log


@pytest.mark.parametrize(
    ("program", "problem"),
    [(None, "not on PATH"), ("echo --grpc", "no --grpc-protocol"), ("exit 1", "--help` failed")],
)
def test_an_engine_that_is_missing_old_or_broken(host, program, problem):
    host.install("trtllm-serve", program) if program else (host.bin / "trtllm-serve").unlink()
    assert_all_gone(host, up := host.start(), 2)
    assert problem in up.log


def test_a_build_that_cannot_publish_kv_events_is_explained(host):
    host.install("trtllm-serve", "echo 'ValueError: Streaming KV events are not supported'; exit 1")
    assert_all_gone(host, up := host.start("--kv-routing", "--trtllm-version=1.3"), 1)
    assert "use 1.4.0rc1 or later, or leave out --kv-routing" in up.log


@pytest.mark.exhaustive
def test_a_dry_run_needs_nothing_and_its_script_works(host):
    script = host.stack.folder / "stack.sh"
    to_file = ["bash", "-c", f'trtllm-sidecar up "$@" > {script}', "-"]
    bare = host.variables["PATH"].partition(":")[2]
    odd_name = "--served-model-name=it's $HOME `id`"
    assert_all_gone(
        host, host.start("--disagg", odd_name, "--dry-run", program=to_file, PATH=bare), 0
    )
    running = host.stack.run("script", ["bash", script], **host.variables)
    wait_until(lambda: status_of(f"{host.url}/v1/models"), "the frontend")
    wait_until(lambda: host.complete(model=odd_name.partition("=")[2]).is_success, "an answer")
    assert [record["gpus"] for record in host.engines()] == ["0", "1"]
    running.signal()
    running.exit_code()


@pytest.mark.exhaustive
def test_the_slurm_example_runs_one_engine_over_all_tasks(host):
    skip_options = 'while [ "${1#--}" != "$1" ]; do shift; done'
    host.install("srun", f'echo "srun $*"; {skip_options}; exec "$@"')
    host.install("trtllm-llmapi-launch", 'exec "$@"')
    variables = {"SLURM_NTASKS": "16", "SLURM_SUBMIT_DIR": str(shared := host.stack.folder)}
    variables["SLURM_JOB_NODELIST"] = "localhost"
    up = host.serve(program=["bash", ROOT / "launch/multinode.sbatch"], **variables)
    assert host.complete().is_success
    assert re.search(rf"srun .* --tp_size=16 --config={shared}/", up.log)
    assert host.engines()[0]["gpus"] is None
    up.signal()
    assert_all_gone(host, up, 0)


@pytest.mark.exhaustive
def test_a_sidecar_that_discovery_drops_comes_back_without_a_new_engine(host):
    up = host.serve()
    engines = host.engines()
    for entry in host.temporary.glob("trtllm-sidecar-*/discovery/v1/*/*"):
        entry.unlink()
    up.wait_for_log("now serving", count=2)
    wait_until(lambda: host.complete().is_success, "an answer")
    assert host.engines() == engines


@pytest.mark.exhaustive
def test_the_admin_routes_can_be_opened_again(host):
    host.serve(DYN_DISABLE_FRONTEND_ADMIN_API="0")
    assert status_of(f"{host.url}/busy_threshold") == 200


@pytest.mark.exhaustive
def test_a_decode_engine_needs_no_block_reuse_for_kv_routing(host):
    no_reuse = '--decode-override-engine-args={"kv_cache_config": {"enable_block_reuse": false}}'
    host.serve("--disagg", "--kv-routing", no_reuse)
    usages = [host.complete(prompt=[11] * 100).json()["usage"] for _ in range(2)]
    assert usages[1]["prompt_tokens_details"]["cached_tokens"] == 96
    assert host.engines()[1]["config"]["kv_cache_config"] == {"enable_block_reuse": False}


@pytest.mark.exhaustive
@pytest.mark.parametrize("as_folder", [False, True])
def test_the_scripted_engine_answers_a_real_models_chat(host, as_folder):
    host.stack.model = str(small_files(MODEL)) if as_folder else MODEL
    host.serve("--engine=scripted")
    assert Client(host.url, "toy").chat("Hello", max_tokens=3).usage.completion_tokens == 3
