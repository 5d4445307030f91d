"""`kubectl apply` under load, with real Deployment controllers and NVIDIA's own frontend."""

import pytest

from tests.support.dynamo_operator import Operator
from tests.support.manifests import deployment_patch, released_manifests, write_overlay
from tests.support.traffic import steady_load
from tests.support.waiting import wait_until

pytestmark = pytest.mark.timeout(500)

# It opens the model's thinking, which only a reasoning parser takes out of the answer.
TEMPLATE = "w11 w12 w13 w14 w15 w16 w17 {{ messages[0].content }} <think>"
CHANGE = {
    "CONTEXT_LENGTH": 16384,
    "DYN_CUSTOM_JINJA_TEMPLATE": "/config/template.jinja",
    "DYN_REASONING_PARSER": "deepseek_r1",
}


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
        logs = (pod.processes["main"].log for pod in self._namespace.pods("frontend"))
        return sum(log.count("is still activating") for log in logs)


def roll_out_the_change(namespace, apply):
    service = namespace.service
    assert what_clients_see(service) == (False, 5, False)
    old = namespace.pods("worker")
    with steady_load(PastActivation(namespace), tokens=50, clients=3) as done:
        apply(CHANGE, {"template.jinja": TEMPLATE})
        namespace.wait_until(lambda: not set(old) & set(namespace.pods()), "the old workers to end")
        finished = len(done)
        wait_until(lambda: len(done) > finished + 12, "answers from the new workers alone")
    assert {what_clients_see(service) for _ in range(4)} == {(True, 9, True)}


@pytest.mark.parametrize("components", [(), ("disaggregated", "kv-routing")], ids=["agg", "disagg"])
def test_under_the_operator_a_new_card_loses_no_request(open_namespace, tmp_path, components):
    def apply(variables=None, files=None):
        variables = {"MODEL": namespace.machine.stack.model, **(variables or {})}
        overlay = write_overlay(
            tmp_path / "overlay", "bases/operator", components, variables, files
        )
        namespace.apply(overlay)

    namespace = open_namespace()
    apply()
    Operator(namespace).run()
    namespace.wait_for_rollout()
    roll_out_the_change(namespace, apply)


def test_plain_loses_no_request_to_an_upgrade_a_new_card_or_evictions(open_namespace, tmp_path):
    def apply(variables=None, files=None, **fields):
        variables = {"MODEL": model, **(variables or {})}
        overlay = write_overlay(tmp_path / "overlay", "bases/plain", (), variables, files, **fields)
        namespace.apply(overlay)

    def evict(pod):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod.name}}
        return namespace.api.post(f"{namespace.route}/pods/{pod.name}/eviction", json=eviction)

    namespace = open_namespace()
    model = namespace.machine.stack.model
    released = released_manifests(tmp_path)
    settings = released / "parts/base/kustomization.yaml"
    settings.write_text(settings.read_text().replace("Qwen/Qwen3-0.6B", model))
    # Its etcd would bind a fixed port for peers.
    etcd = released / "plain/etcd.yaml"
    peers = "- etcd\n            - --listen-peer-urls=http://127.0.0.1:2380\n"
    etcd.write_text(etcd.read_text().replace("- etcd\n", peers))
    namespace.apply(released / "plain")
    namespace.wait_for_rollout()
    wait_until(namespace.service.answers, "the released manifests to serve")

    with steady_load(namespace.service, tokens=50, clients=3):
        apply()
        namespace.wait_for_rollout()
    assert [len(namespace.pods(part)) for part in ("frontend", "worker", "etcd")] == [2, 1, 3]

    sooner = [deployment_patch("worker", {"minReadySeconds": 3})]
    roll_out_the_change(namespace, lambda *change: apply(*change, patches=sooner))

    (worker,) = namespace.pods("worker")
    worker_id = worker.status["worker_id"]
    members = namespace.pods("etcd")
    with steady_load(namespace.service, tokens=50, clients=3):
        assert evict(namespace.pods("frontend")[0]).is_success
        for number, member in enumerate(members):
            namespace.wait_until(lambda member=member: evict(member).is_success, "an eviction")
            if number == 0:
                assert evict(members[1]).status_code == 429
            namespace.wait_until(lambda member=member: member not in namespace.pods(), "its end")
        namespace.wait_for_rollout()
    assert (worker.status["state"], worker.status["worker_id"]) == ("serving", worker_id)
