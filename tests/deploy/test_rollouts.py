"""`kubectl apply` under load, with real Deployment controllers and NVIDIA's own frontend."""

import json
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.dynamo_operator import Operator
from tests.support.manifests import (
    deployment_patch,
    released_manifests,
    settling_patch,
    write_overlay,
)
from tests.support.releases import install_release
from tests.support.traffic import steady_load
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.exhaustive, pytest.mark.timeout(500)]

# It opens the model's thinking, which only a reasoning parser takes out of the answer.
TEMPLATE = "w11 w12 w13 w14 w15 w16 w17 {{ messages[0].content }} <think>"
BEFORE = {"CONTEXT_LENGTH": 4096}
CHANGE = {
    "CONTEXT_LENGTH": 16384,
    "DYN_CUSTOM_JINJA_TEMPLATE": "/config/template.jinja",
    "DYN_REASONING_PARSER": "deepseek_r1",
}
# A leg logs this after 5 s alone, by when it would have been ready.
WAITING = "worker is listed at"


def what_clients_see(service):
    """Whether a long prompt is served, the tokens of a short chat, and whether it is parsed."""
    chat = service.post(
        "chat/completions", messages=[{"role": "user", "content": "w20"}], max_tokens=3
    ).json()
    return (
        service.post(prompt=[10] * 9000, max_tokens=1).status_code == 200,
        chat["usage"]["prompt_tokens"],
        bool(chat["choices"][0]["message"].get("reasoning_content")),
    )


class PastActivation:
    """Tries again after the one 503 that the manual names, and that no worker can prevent."""

    def __init__(self, namespace):
        self._namespace = namespace

    def post(self, **body):
        def unless_activating():
            before = self._refusals()
            reply = self._namespace.service.post(**body)
            return (reply.status_code != 503 or self._refusals() == before) and [reply]

        return wait_until(unless_activating, "the prefill router", 5)[0]

    def _refusals(self):
        # A pod that is starting or ending has no process.
        processes = (pod.processes.get("main") for pod in self._namespace.pods("frontend"))
        return sum(process.log.count("is still activating") for process in processes if process)


def roll_out_the_change(namespace, apply, also_replaced=()):
    service = namespace.service
    assert what_clients_see(service) == (False, 5, False)
    old = [*namespace.pods("worker"), *also_replaced]
    with short_and_long_answers(PastActivation(namespace)) as done:
        apply(CHANGE, {"template.jinja": TEMPLATE})
        namespace.wait_until(lambda: not set(old) & set(namespace.pods()), "the old workers to end")
        finished = len(done)
        wait_until(lambda: len(done) > finished + 12, "answers from the new workers alone")
    assert {what_clients_see(service) for _ in range(4)} == {(True, 9, True)}


@contextmanager
def short_and_long_answers(service):
    """The long ones take 12 s: more than the frontend's hook and its default 5 s together."""
    with steady_load(service, tokens=1200, clients=4), steady_load(service, 50, 2) as done:
        yield done


def applier(namespace, folder, components=(), patches=(), **fields):
    def apply(variables=None, files=None, further=()):
        variables = {"MODEL": namespace.machine.stack.model, **BEFORE, **(variables or {})}
        all_patches = [settling_patch(4), *patches, *further]
        write_overlay(
            folder, "bases/operator", components, variables, files, patches=all_patches, **fields
        )
        namespace.apply(folder)

    return apply


@pytest.mark.parametrize("grove", [True, False], ids=["Grove", "no Grove"])
def test_under_the_operator_one_worker_and_the_frontends_roll_and_lose_no_request(
    open_namespace, tmp_path, grove
):
    namespace = open_namespace()
    apply = applier(namespace, tmp_path / "overlay")
    apply()
    Operator(namespace, has_grove=grove).run()
    namespace.wait_for_rollout()
    frontends = namespace.pods("frontend")
    restart = deployment_patch("frontend", {"template": {"metadata": {"annotations": {"a": "b"}}}})
    roll_out_the_change(namespace, lambda *change: apply(*change, [restart]), frontends)


@pytest.mark.parametrize(("slow", "count"), [("decode", 1), ("prefill", 2)])
def test_no_old_leg_ends_before_both_new_legs_serve(open_namespace, tmp_path, slow, count):
    def apply_and_hold_one_leg_back(*change):
        old = namespace.pods("worker")
        namespace.loading.add(slow)
        apply(*change)

        def new_leg_waits():
            new = [pod for pod in namespace.pods("worker") if pod not in old and pod.may_load()]
            return (
                new and "runtime" in new[0].processes and WAITING in new[0].processes["runtime"].log
            )

        namespace.wait_until(new_leg_waits, "the quicker leg")
        assert not any(pod.deleted.is_set() for pod in old)
        namespace.loading.clear()

    namespace = open_namespace()
    replicas = [{"name": f"trtllm-{name}", "count": count} for name in ("worker", "prefill")]
    components = ["disaggregated", "kv-routing"]
    apply = applier(namespace, tmp_path / "overlay", components, replicas=replicas)
    apply()
    Operator(namespace).run()
    namespace.wait_for_rollout()
    roll_out_the_change(namespace, apply_and_hold_one_leg_back)


def test_under_grove_a_rollout_is_an_outage_and_a_second_namespace_is_none(
    open_namespace, tmp_path
):
    path = "/metadata/annotations"
    wish = json.dumps([{"op": "add", "path": path, "value": {"nvidia.com/enable-grove": "true"}}])
    patch = {"target": {"kind": "DynamoGraphDeployment"}, "patch": wish}
    old = open_namespace()
    apply_old = applier(old, tmp_path / "old", patches=[patch])
    apply_old()
    assert Operator(old).run().uses_grove
    old.wait_for_rollout()

    gateway = SimpleNamespace(post=old.service.post)
    with short_and_long_answers(gateway) as done:
        new = open_namespace(old.machine.stack.model)
        applier(new, tmp_path / "new")()
        Operator(new).run()
        new.wait_for_rollout()
        gateway.post = new.service.post
        finished = len(done)
        wait_until(lambda: len(done) > finished + 6, "answers from the new namespace")
        wait_until(lambda: not any(p.status["open_requests"] for p in old.pods("worker")), "", 60)
        old.loading.add("worker")
        apply_old({"CONTEXT_LENGTH": 8192})
        old.wait_until(lambda: not old.service.answers(), "the outage")


def test_plain_loses_no_request_to_an_upgrade_a_new_card_or_evictions(open_namespace, tmp_path):
    def apply(variables=None, files=None, **fields):
        variables = {"MODEL": model, **BEFORE, **(variables or {})}
        overlay = write_overlay(tmp_path / "overlay", "bases/plain", (), variables, files, **fields)
        namespace.apply(overlay)

    def evict(pod):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod.name}}
        return namespace.api.post(f"{namespace.route}/pods/{pod.name}/eviction", json=eviction)

    namespace = open_namespace()
    model = namespace.machine.stack.model
    sooner = [deployment_patch("worker", {"minReadySeconds": 3})]
    install_release(tmp_path)
    # The variable stands for the release's image.
    apply({"PYTHONPATH": tmp_path / "installed"}, root=released_manifests(tmp_path), patches=sooner)
    namespace.wait_for_rollout()
    wait_until(namespace.service.answers, "the released manifests to serve")

    (old,) = namespace.pods("worker")
    environment = Path(f"/proc/{old.processes['runtime'].popen.pid}/environ").read_text()
    assert f"PYTHONPATH={tmp_path}/installed" in environment
    with steady_load(namespace.service, tokens=50, clients=3):
        apply(patches=sooner)
        namespace.wait_until(lambda: old not in namespace.pods(), "the old worker to end")
        namespace.wait_for_rollout()
    assert [len(namespace.pods(part)) for part in ("frontend", "worker", "etcd")] == [2, 1, 3]

    roll_out_the_change(namespace, lambda *change: apply(*change, patches=sooner))

    (worker,) = namespace.pods("worker")
    worker_id = worker.status["worker_id"]
    members = namespace.pods("etcd")
    with steady_load(namespace.service, tokens=50, clients=3):
        frontend = namespace.pods("frontend")[0]
        assert evict(frontend).is_success
        # NVIDIA's frontend can exit if a member of etcd is away while it starts.
        namespace.wait_until(lambda: frontend not in namespace.pods(), "its end")
        namespace.wait_for_rollout()
        for number, member in enumerate(members):
            namespace.wait_until(lambda member=member: evict(member).is_success, "an eviction")
            if number == 0:
                assert evict(members[1]).status_code == 429
            namespace.wait_until(lambda member=member: member not in namespace.pods(), "its end")
        namespace.wait_for_rollout()
    assert (worker.status["state"], worker.status["worker_id"]) == ("serving", worker_id)
