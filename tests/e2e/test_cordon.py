"""`cordon` and `uncordon`, on real fleets. tests/health has their decisions."""

import json
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from sidecar.dynamo_io.offers import router_modes
from tests.support.kv import event_options
from tests.support.releases import install_release
from tests.support.services import revoke_lease, start_etcd
from tests.support.stack import RUST, SAME_BLOCKS, http
from tests.support.tiers import exhaustive_but
from tests.support.traffic import assert_whole_answer, open_streams, steady_load
from tests.support.waiting import wait_until

# As on another host, from where only discovery leads to a sidecar.
AFAR = {"POD_UID": "elsewhere"}


@pytest.fixture
def stack(stack):
    """Sidecars of other tests are then not beside ours."""
    stack.variables["POD_UID"] = f"{os.getpid()}-{stack.folder.name}"
    return stack


def done(stack, *arguments, **variables):
    result = stack.command(*arguments, **variables)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def refused(stack, *arguments, **variables):
    result = stack.command(*arguments, **variables)
    assert (result.returncode, result.stdout) == (1, "")
    return result.stderr


def assert_gets_nothing(worker, answers):
    calls, finished = worker.engine.state["calls"], len(answers)
    wait_until(lambda: len(answers) > finished + 20, "answers from the others")
    assert worker.engine.state["calls"] == calls


@pytest.mark.parametrize(
    "mode", exhaustive_but(sorted(set(router_modes()) - {"direct"}), "round-robin")
)
def test_under_each_router_it_gets_no_request_and_none_is_lost(stack, mode):
    worker, peer = (stack.worker(step_ms=5, sidecar={"drain_grace_secs": 2}) for _ in range(2))
    frontend = stack.frontend(router_mode=mode).wait_for_workers([worker.engine, peer.engine])
    with steady_load(frontend, clients=3) as answers:
        assert f"worker {worker.name} is cordoned" in done(stack, "cordon", worker.name, **AFAR)
        assert_gets_nothing(worker, answers)
        assert f"worker {worker.name} is serving" in done(stack, "uncordon", worker.name)
        calls = worker.engine.state["calls"]
        wait_until(lambda: worker.engine.state["calls"] > calls, "traffic")
    assert worker.state_changes == ["serving", "cordoned", "serving"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_leg_is_cordoned_through_etcd_beside_other_kinds(stack, tmp_path_factory, role):
    stack.variables |= start_etcd(stack)
    released = install_release(tmp_path_factory.mktemp("release"))
    worker = stack.worker(role, sidecar={"drain_grace_secs": 2})
    old = stack.worker("decode" if role == "prefill" else "prefill", released)
    frontend = stack.frontend().wait_ready()
    assert "last worker of its role" in refused(stack, "cordon", worker.name, **AFAR)
    assert "last worker of its role" in refused(stack, "cordon", old.name, **AFAR)
    frontend.wait_for_workers([stack.worker(role, RUST, **SAME_BLOCKS).engine])
    with steady_load(frontend, clients=2) as answers:
        done(stack, "cordon", worker.status["worker_id_decimal"], **AFAR)
        assert_gets_nothing(worker, answers)
        shown = json.loads(done(stack, "status", "--json"))["workers"]
        assert [w["state"] for w in shown if w["worker_id_hex"] == worker.name] == ["cordoned"]
        done(stack, "uncordon", worker.name.upper(), **AFAR)
        frontend.wait_for_workers([worker.engine])


def test_open_requests_finish_even_if_they_have_no_token_yet(stack):
    def listed():
        instances = http.get(f"{frontend.url}/health?instances=true").json()["instances"]
        return {f"{i['instance_id']:x}" for i in instances if i["endpoint"] == "generate"}

    worker = stack.worker(step_ms=20)
    frontend = stack.frontend().wait_ready()
    with open_streams(frontend, [worker.engine], 150), ThreadPoolExecutor() as client:
        with worker.engine.wedged():
            queued = client.submit(assert_whole_answer, frontend)
            wait_until(lambda: worker.status["open_requests"] == 3)
            stack.worker().wait_for_state("serving")
            assert worker.name in listed()
            done(stack, "cordon", worker.name)
            wait_until(lambda: worker.name not in listed(), "the frontend to drop it")
            assert worker.status["open_requests"] == 3
        queued.result()


@pytest.mark.exhaustive
def test_the_router_finds_its_cache_again(stack):
    def cached(prompt):
        usage = frontend.post(prompt=prompt, max_tokens=1).json()["usage"]
        return (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)

    worker = stack.worker(**event_options(1))
    frontend = stack.frontend(router_mode="kv").wait_ready()
    prompts = [[20 + number] * 500 for number in range(40)]
    assert not any(map(cached, prompts))
    frontend.wait_for_workers([stack.worker(**event_options(1)).engine])
    done(stack, "cordon", worker.name)
    done(stack, "uncordon", worker.name)
    frontend.wait_for_workers([worker.engine])
    # Each is asked for once, so by chance half would go to the other worker.
    assert sum(map(bool, map(cached, prompts))) > 34


def test_with_no_id_it_takes_the_one_sidecar_beside_it(stack):
    assert "no sidecar that can be cordoned runs beside" in refused(stack, "cordon")
    worker = stack.worker()
    worker.wait_for_state("serving")
    assert "pass --force" in refused(stack, "cordon")
    # Many more can reach these ports than the socket.
    for url in (worker.probe_url, worker.system_url):
        for route in ("cordon", "engine/cordon", "status"):
            assert http.post(f"{url}/{route}", json={"cordon": True}).status_code in (404, 405)
    assert worker.state_changes == ["serving"]
    done(stack, "cordon", "--force")
    assert worker.probe("/ready") == 503
    assert " is serving: " in done(stack, "uncordon")

    names = sorted([worker.name, stack.worker().wait_for_state("serving")["worker_id_hex"]])
    assert f"name one of {', '.join(names)}" in refused(stack, "uncordon")
    assert "no sidecar of ours has that id" in refused(stack, "cordon", "abc")
    assert stack.command("cordon", "gpu-7").returncode == 2


@pytest.mark.exhaustive
def test_a_cordon_outlasts_a_restart_in_place(stack):
    stack.variables |= start_etcd(stack)
    worker = stack.worker()
    first = worker.wait_for_state("serving")["worker_id"]
    done(stack, "cordon", "--force")
    revoke_lease(stack, first)
    status = worker.wait_for_status(
        lambda s: s["worker_id"] not in (None, first) and s["engine"], timeout=60
    )
    assert status["state"] == "cordoned"
    assert " is serving: " in done(stack, "uncordon")


@pytest.mark.skipif(os.geteuid() or not shutil.which("setpriv"), reason="needs root and setpriv")
def test_another_user_of_the_host_is_refused(stack):
    worker = stack.worker()
    worker.wait_for_state("serving")
    address = f"trtllm-sidecar/{stack.variables['POD_UID'][-63:]}/{worker.name}"
    script = (
        "use IO::Socket::UNIX; $s = IO::Socket::UNIX->new(Peer => chr(0) . $ARGV[0]) or die $!;"
        'print $s qq({"cordon": true, "force": true}\\n); print scalar <$s>'
    )
    reply = subprocess.check_output(["setpriv", "--reuid=65534", "perl", "-e", script, address])
    assert "as its user" in json.loads(reply)["refusal"]
    assert worker.state_changes == ["serving"]
