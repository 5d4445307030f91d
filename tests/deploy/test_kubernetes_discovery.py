"""The manifests' workers under Dynamo's Kubernetes discovery, on a real control plane."""

from contextlib import closing, contextmanager

import pytest

from tests.support.cluster import DISCOVERY_LABELS, ControlPlane, Namespace
from tests.support.manifests import workers_of
from tests.support.real_model import MODEL, QUESTION, reference
from tests.support.stack import Stack, http
from tests.support.traffic import assert_whole_answer, steady_load
from tests.support.waiting import wait_until

pytestmark = pytest.mark.timeout(400)


@pytest.fixture(scope="module")
def control_plane(tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("cluster")) as stack:
        plane = ControlPlane(stack)
        with closing(plane.api):
            yield plane


@pytest.fixture
def deploy(control_plane, tmp_path):
    @contextmanager
    def deployment(variant, model=None):
        with (
            Stack(tmp_path, model) as stack,
            closing(Namespace(control_plane, stack, variant)) as namespace,
        ):
            yield namespace

    return deployment


def wait_for_traffic(frontend, worker):
    before = worker.wait_ready().calls
    wait_until(lambda: frontend.answers() and worker.calls > before, "a request on the worker", 60)


@pytest.mark.parametrize("variant", ["agg", "disagg-kv"])
def test_workers_serve_withdraw_return_and_are_replaced_under_load(deploy, variant):
    with deploy(variant) as namespace:
        frontend = namespace.frontend()
        old = {name: namespace.worker(name) for name in workers_of(variant)}
        for worker in old.values():
            wait_for_traffic(frontend, worker)
        assert_whole_answer(frontend)

        for worker in old.values():
            http.post(f"{worker.admin_url}/condition", json={"ready": False})
        for worker in old.values():
            assert "reports not ready" in worker.wait_ready(False).status["reason"]
        # A pod that is not ready shows no model card either.
        wait_until(lambda: frontend.post(prompt=[10]).status_code == 404, "the model to go")
        for worker in old.values():
            http.post(f"{worker.admin_url}/condition", json={})
        for worker in old.values():
            wait_for_traffic(frontend, worker)

        with steady_load(frontend, tokens=50) as done:
            new = {name: namespace.worker(name) for name in old}
            for name, worker in old.items():
                wait_until(lambda name=name: new[name].wait_ready().calls, "traffic on a new pod")
                worker.delete()
            finished = len(done)
            wait_until(lambda: len(done) > finished + 6, "answers from the new pods alone")


def test_a_worker_that_is_unlisted_says_so_and_comes_back(deploy):
    with deploy("agg") as namespace:
        frontend, worker = namespace.frontend(), namespace.worker("worker")
        wait_for_traffic(frontend, worker)

        entries = f"apis/nvidia.com/v1alpha1/namespaces/{namespace.name}/dynamoworkermetadatas"
        namespace.api.delete(f"{entries}/{worker.pod.name}").raise_for_status()
        worker.pod.sidecar_process.wait_for_log("now withdrawn: Kubernetes discovery does not list")
        wait_for_traffic(frontend, worker)
        wait_until(lambda: worker.status["state"] == "serving")

        namespace.set_service_labels({})
        wait_until(lambda: not worker.pod.passes(worker.pod.sidecar, "readiness"), "/ready to fail")
        assert "a Service labelled" in worker.status["reason"]
        # The hard case: once the pod is unready, only the worker's own retry can get it listed.
        worker.mark_unready()
        namespace.set_service_labels(DISCOVERY_LABELS)
        wait_for_traffic(frontend, worker)


def test_of_two_conflicting_pods_that_start_together_one_serves_and_then_the_other(deploy):
    with deploy("agg") as namespace:
        frontend = namespace.frontend()
        workers = [namespace.worker("worker", CONTEXT_LENGTH=n) for n in ("4096", "8192")]
        frontend.wait_ready()

        def loser():
            return next((w for w in workers if "conflicts" in w.status["reason"]), None)

        waiting = wait_until(loser, "one pod to give way", 60)
        (winner,) = (worker for worker in workers if worker is not waiting)
        wait_for_traffic(frontend, winner)
        assert waiting.wait_ready(False).pod.passes(waiting.pod.engine, "startup")
        winner.delete()
        wait_for_traffic(frontend, waiting)


def test_a_real_model_answers(deploy):
    with deploy("agg", MODEL) as namespace:
        frontend = namespace.frontend()
        wait_for_traffic(frontend, namespace.worker("worker", STAND_IN_SOURCE="cpu"))
        answer = frontend.chat(QUESTION, temperature=0, max_tokens=16).choices[0].message.content
    assert answer == reference(16)[2]
