"""The manifests' workers under Dynamo's Kubernetes discovery, on a real control plane."""

import itertools
import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timezone

import pytest
from huggingface_hub import list_repo_tree, model_info
from huggingface_hub.errors import HfHubHTTPError

from tests.support.dynamo_operator import DISCOVERY_LABELS, Operator
from tests.support.manifests import gpus_patch, settling_patch, workers_of, write_overlay
from tests.support.pods import Pod
from tests.support.real_model import MODEL, QUESTION, reference
from tests.support.stack import OURS, Client, http
from tests.support.traffic import assert_whole_answer, steady_load
from tests.support.waiting import wait_until

pytestmark = pytest.mark.timeout(400)


@pytest.fixture
def deploy(open_namespace, tmp_path):
    """Gives the operator, with which a test starts single pods, and a client of the frontend."""

    def deployed(*components, model=None, files=None, patches=(), **variables):
        namespace = open_namespace(model, **variables)
        model = namespace.machine.stack.model
        overlay = tmp_path / "overlay"
        patches = [settling_patch(0), *patches]
        write_overlay(
            overlay, "bases/operator", components, {"MODEL": model}, files, patches=patches
        )
        namespace.apply(overlay)
        operator = Operator(namespace)
        return operator, Client(operator.start_pod("frontend", "frontend").url(8000), model)

    return deployed


def wait_for_traffic(frontend, worker):
    before = worker.wait_ready().calls
    wait_until(lambda: frontend.answers() and worker.calls > before, "a request on the worker", 60)


def test_a_pod_is_found_only_while_it_is_ready_and_hidden_it_still_reaches_its_peer(deploy):
    operator, frontend = deploy()
    leaving, staying = (operator.start_pod("worker", name) for name in ("leaving", "staying"))
    for worker in (leaving, staying):
        wait_for_traffic(frontend, worker)
    assert leaving.execute(leaving.sidecar, [*OURS, "cordon"]).returncode == 0
    leaving.wait_ready(False)
    fleet = json.loads(staying.execute(staying.sidecar, [*OURS, "status", "--json"]).stdout)
    assert sorted(worker["state"] for worker in fleet["workers"]) == ["cordoned", "serving"]
    assert leaving.execute(leaving.sidecar, [*OURS, "uncordon"]).returncode == 0
    wait_for_traffic(frontend, leaving)


@pytest.mark.exhaustive
@pytest.mark.parametrize("components", [(), ("disaggregated", "kv-routing")], ids=["agg", "disagg"])
def test_workers_serve_withdraw_return_and_are_replaced_under_load(deploy, components):
    operator, frontend = deploy(*components)
    names = list(workers_of([operator.graph]))
    old = [operator.start_pod(name, f"old-{name}") for name in names]
    for worker in old:
        wait_for_traffic(frontend, worker)
    assert_whole_answer(frontend)
    status = [*OURS, "status", "--json"]
    fleet = json.loads(old[0].execute(old[0].sidecar, status).stdout)
    assert (fleet["findings"], len(fleet["workers"])) == ([], len(old))
    assert {worker["sidecar_version"] for worker in fleet["workers"]} == {old[0].status["version"]}

    for worker in old:
        http.post(f"{worker.url('admin')}/condition", json={"ready": False})
    for worker in old:
        assert "reports not ready" in worker.wait_ready(False).status["reason"]
    # A pod that is not ready shows no model card either.
    wait_until(lambda: frontend.post(prompt=[10]).status_code == 404, "the model to go")
    for worker in old:
        http.post(f"{worker.url('admin')}/condition", json={})
    for worker in old:
        wait_for_traffic(frontend, worker)

    with steady_load(frontend, tokens=50, clients=3) as done:
        new = [operator.start_pod(name, f"new-{name}") for name in names]
        for leaving, coming in zip(old, new, strict=True):
            wait_until(lambda coming=coming: coming.wait_ready().calls, "traffic on a new pod")
            leaving.delete()
        finished = len(done)
        wait_until(lambda: len(done) > finished + 6, "answers from the new pods alone")


@pytest.mark.exhaustive
@pytest.mark.parametrize("role", ["agg", "prefill", "decode"])
def test_hidden_pods_are_counted_shown_and_brought_back(deploy, role):
    def command(pod, *arguments):
        return pod.execute(pod.sidecar, [*OURS, *arguments])

    def states_in_status():
        fleet = json.loads(command(good, "status", "--json").stdout)
        return sorted(worker["state"] for worker in fleet["workers"] if worker["role"] == role)

    operator, frontend = deploy(*([] if role == "agg" else ["disaggregated"]))
    names = set(workers_of([operator.graph]))
    (own,) = (name for name in names if role == "agg" or role in name)
    others = [operator.start_pod(name, "other") for name in names - {own}]
    good, *sick = pods = [operator.start_pod(own, f"{role}-{number}") for number in range(3)]
    for pod in (*others, *pods):
        wait_for_traffic(frontend, pod)

    tokens = itertools.cycle(range(10, 1000))
    for pod in sick:
        http.post(f"{pod.url('admin')}/faults", json={"kind": "error", "times": 10**6})
        wait_until(
            lambda pod=pod: (
                # One request that fails again and again would count once.
                frontend.post(prompt=[next(tokens)], max_tokens=2)
                and (pod.status["state"] == "ejected" or "too few" in pod.processes["runtime"].log)
            ),
            "the verdict",
            60,
        )
        if pod is sick[0]:
            pod.wait_ready(False)
    # The first may have returned meanwhile. Only a further failure then takes one of them out.
    wait_until(
        lambda: (
            frontend.post(prompt=[next(tokens)], max_tokens=2)
            and states_in_status() == ["ejected", "serving", "serving"]
        ),
        "one to be out",
        60,
    )
    for pod in sick:
        http.post(f"{pod.url('admin')}/reset")
    wait_for_traffic(frontend, sick[0])

    with steady_load(frontend, clients=2):
        by_id = command(good, "cordon", sick[0].status["worker_id_hex"])
        assert (by_id.returncode, command(sick[1], "cordon").returncode) == (0, 0), by_id.stderr
        for pod in sick:
            pod.wait_ready(False)
        assert b"last worker" in command(good, "cordon").stderr
        assert states_in_status() == ["cordoned", "cordoned", "serving"]
        assert command(sick[0], "uncordon").returncode == 0
        wait_for_traffic(frontend, sick[0])


@pytest.mark.exhaustive
@pytest.mark.parametrize("deleted", [["decode"], ["prefill", "decode"]], ids=" and ".join)
def test_a_prefill_that_outlasts_the_readiness_probes_finds_its_deleted_decode_pod(deploy, deleted):
    operator, frontend = deploy("disaggregated", "kv-routing")
    pods = {role: operator.start_pod(role, role) for role in ("prefill", "decode")}
    for pod in pods.values():
        wait_for_traffic(frontend, pod)
    prefill = pods["prefill"]
    fault = {"kind": "stall", "after_tokens": 0, "seconds": 20}
    http.post(f"{prefill.url('admin')}/faults", json=fault).raise_for_status()
    with ThreadPoolExecutor() as threads:
        answer = threads.submit(assert_whole_answer, frontend)
        wait_until(lambda: prefill.status["open_requests"])
        for role in deleted:
            namespace = prefill.namespace
            namespace.api.delete(f"{namespace.route}/pods/{role}").raise_for_status()
            if role == "prefill":
                prefill.wait_ready(False)
        answer.result()
    assert "waits for the prefills" in pods["decode"].processes["runtime"].log
    wait_until(lambda: not pods["decode"].thread.is_alive(), "the decode pod's end")


def as_in_a_cluster(namespace, folder):
    """Variables with which a sidecar finds its service account in that folder."""
    folder.mkdir()
    certificates = namespace.control_plane.kubeconfig.with_name("certificates")
    (folder / "ca.crt").write_bytes((certificates / "apiserver.crt").read_bytes())
    (folder / "token").write_text("test")
    (folder / "namespace").write_text(namespace.name)
    (folder / "sitecustomize.py").write_text(
        "import pathlib, sidecar.worker.membership.lost_nodes as module\n"
        "module.SERVICE_ACCOUNT = pathlib.Path(__file__).parent\n"
    )
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")])),
        "KUBERNETES_SERVICE_HOST": "127.0.0.1",
        "KUBERNETES_SERVICE_PORT": str(namespace.api.base_url.port),
    }


@pytest.mark.exhaustive
def test_a_worker_on_a_lost_node_leaves_routing_and_returns_with_its_node(deploy, tmp_path):
    def send_heartbeats():
        now = datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")
        ready = {"type": "Ready", "status": "True", "lastHeartbeatTime": now}
        for node in list(alive):
            namespace.patch(f"api/v1/nodes/{node}/status", {"status": {"conditions": [ready]}})

    def listed():
        fleet = json.loads(staying.execute(staying.sidecar, [*OURS, "status", "--json"]).stdout)
        return len(fleet["workers"])

    operator, frontend = deploy()
    namespace = operator.namespace
    namespace.control_plane.create("api/v1/nodes", {"metadata": {"name": "other"}})
    namespace.nodes["lost"] = "other"
    alive = {"node", "other"}
    namespace.repeat(send_heartbeats)
    namespace.control_plane.run_controllers(
        namespace.machine.stack,
        controllers="nodelifecycle",
        node_monitor_period="1s",
        node_monitor_grace_period="10s",
    )
    account = tmp_path / "account"
    staying = operator.start_pod("worker", "staying", **as_in_a_cluster(namespace, account))
    lost = operator.start_pod("worker", "lost")
    for worker in (staying, lost):
        wait_for_traffic(frontend, worker)
    assert (listed(), staying.status["warnings"]) == (2, [])

    alive.remove("other")
    with lost.cut_off():
        staying.processes["runtime"].wait_for_log("the pod lost has lost its node", timeout=120)
        wait_until(lambda: listed() == 1, "discovery to drop it")
        # Such a request cannot migrate, so it would fail on the lost worker.
        for _ in range(8):
            assert frontend.post(prompt=[10], max_tokens=2, n=2, temperature=1).status_code == 200
        alive.add("other")
    wait_for_traffic(frontend, lost)

    (account / "token").write_text("expired")
    (warning,) = wait_until(lambda: staying.status["warnings"], "a warning")
    assert "status 401" in warning


@pytest.mark.exhaustive
def test_a_worker_that_is_unlisted_says_so_and_comes_back(deploy):
    def set_labels(labels):
        patch = {"metadata": {"labels": {key: labels.get(key) for key in DISCOVERY_LABELS}}}
        namespace.patch(f"{namespace.route}/pods/worker", patch)

    operator, frontend = deploy()
    worker = operator.start_pod("worker", "worker")
    namespace = worker.namespace
    wait_for_traffic(frontend, worker)

    entries = f"apis/nvidia.com/v1alpha1/namespaces/{namespace.name}/dynamoworkermetadatas"
    namespace.api.delete(f"{entries}/worker").raise_for_status()
    worker.processes["runtime"].wait_for_log("now withdrawn: Kubernetes discovery does not list")
    wait_for_traffic(frontend, worker)
    wait_until(lambda: worker.status["state"] == "serving")

    set_labels({})
    wait_until(lambda: not worker.passes(worker.sidecar, "readiness"), "/ready to fail")
    assert "dynamo-discovery-enabled" in worker.status["reason"]
    # The hard case: once the pod is unready, only the worker's own retry can get it listed.
    worker.mark_unready()
    set_labels(DISCOVERY_LABELS)
    wait_for_traffic(frontend, worker)


@pytest.mark.exhaustive
def test_of_two_conflicting_pods_that_start_together_one_serves_and_then_the_other(deploy):
    def has_conflict(worker):
        lines = http.get(f"{worker.url(9090)}/metrics").text.splitlines()
        (value,) = (line.split()[-1] for line in lines if line.startswith("sidecar_card_conflict"))
        return float(value)

    operator, frontend = deploy()
    # The takeover waits for this and 30 s more.
    quick = {"DYN_WORKER_GRACEFUL_SHUTDOWN_TIMEOUT": "1"}
    workers = [
        operator.start_pod("worker", f"w{n}", TRTLLM_CONTEXT_LENGTH=n, **quick)
        for n in ("4096", "8192")
    ]
    wait_until(frontend.answers, "an answer", 60)

    def loser():
        return next((w for w in workers if "conflicts" in w.status["reason"]), None)

    waiting = wait_until(loser, "one pod to give way", 60)
    (winner,) = (worker for worker in workers if worker is not waiting)
    wait_for_traffic(frontend, winner)
    assert waiting.wait_ready(False).passes(waiting.main, "startup")
    wait_until(lambda: (has_conflict(waiting), has_conflict(winner)) == (1, 0))
    winner.delete()
    wait_for_traffic(frontend, waiting)
    wait_until(lambda: not has_conflict(waiting))


@pytest.mark.exhaustive
def test_a_real_model_is_downloaded_once_and_answers_with_no_internet(deploy, tmp_path):
    try:
        list(list_repo_tree(MODEL, revision=model_info(MODEL).sha, recursive=True))
    except HfHubHTTPError as error:
        pytest.skip(f"`hf download` needs a listing that this mirror lacks: {error}")
    operator, frontend = deploy("model-cache", model=MODEL, STAND_IN_SOURCE="cpu")
    worker = operator.start_pod("worker", "worker")
    wait_until(lambda: worker.processes)
    worker.processes["wait-for-model"].wait_for_log(f"waiting for {MODEL}")
    assert "runtime" not in worker.processes

    (job,) = worker.namespace.get("jobs", "batch/v1")
    download = Pod(worker.machine, job["spec"]["template"], "download")
    assert download.start(download.main).exit_code(200) == 0, download.processes["download"].log
    wait_for_traffic(frontend, worker)
    answer = frontend.chat(QUESTION, temperature=0, max_tokens=16).choices[0].message.content
    assert answer == reference(16)[2]

    weights = [path.relative_to(tmp_path).parts[0] for path in tmp_path.rglob("*.safetensors")]
    assert weights == ["trtllm-model-cache"]
    again = Pod(worker.machine, job["spec"]["template"], "again", HF_HUB_OFFLINE="1")
    assert again.start(again.main).exit_code() == 0


@pytest.mark.exhaustive
def test_an_engine_on_two_nodes_has_each_nodes_events_relayed_from_there(deploy):
    def stored_blocks(pod):
        lines = http.get(f"{pod.url(9090)}/metrics").text.splitlines()
        counts = (line for line in lines if line.startswith("sidecar_kv_stored_blocks_total"))
        return {re.search(r'dp_rank="(\d)"', line)[1] for line in counts if float(line.split()[-1])}

    files = {"engine.yaml": "enable_attention_dp: true"}
    patches = [gpus_patch("worker", 2)]
    operator, frontend = deploy("multinode", "kv-routing", files=files, patches=patches)
    # In Grove's order.
    follower = operator.start_pod("worker-follower", "follower").wait_ready()
    leader = operator.start_pod("worker", "leader")
    wait_for_traffic(frontend, leader)
    wait_until(lambda: follower.status["state"] == "serving", "the relay")
    assert (leader.home / "ssh").read_text() == "worker-wkr-0.trtllm\n"
    assert (
        "worker-ldr-0.trtllm:2,worker-wkr-0.trtllm:2\n-n\n4\n"
        in (leader.home / "mpirun").read_text()
    )

    def cached(number):
        usage = frontend.post(prompt=[10 + number] * 200, max_tokens=1).json()["usage"]
        return (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)

    numbers = itertools.count()
    wait_until(
        lambda: cached(next(numbers)) == 0 and len(stored_blocks(follower)) == 2, "ranks 2, 3"
    )
    assert stored_blocks(follower) == {"2", "3"}
    assert stored_blocks(leader) <= {"0", "1"}
    # Without the relayed events, a prompt on the follower would be found by chance alone.
    fresh = [next(numbers) for _ in range(16)]
    assert not any(map(cached, fresh))
    assert all(map(cached, fresh))
