"""A real Kubernetes API server judges the manifests. No kubelet runs, so no pod does."""

import copy
from contextlib import closing

import pytest

from tests.support.cluster import start_api_server
from tests.support.manifests import VARIANTS, objects_of, pods_of, render, workers_of
from tests.support.stack import Stack

ROUTES = {
    "ConfigMap": "api/v1/namespaces/{}/configmaps",
    "Service": "api/v1/namespaces/{}/services",
    "Pod": "api/v1/namespaces/{}/pods",
    "Deployment": "apis/apps/v1/namespaces/{}/deployments",
    "NetworkPolicy": "apis/networking.k8s.io/v1/namespaces/{}/networkpolicies",
}
CUSTOM_KINDS = {"DynamoGraphDeployment", "PodMonitor", "PrometheusRule"}


@pytest.fixture(scope="module")
def submit(tmp_path_factory):
    def dry_run(item, namespace="baseline"):
        route = ROUTES[item["kind"]].format(namespace)
        reply = api.post(route, json=item, params={"dryRun": "All", "fieldValidation": "Strict"})
        return reply.headers.get("warning") if reply.is_success else reply.json()["message"]

    with Stack(tmp_path_factory.mktemp("api")) as stack, closing(start_api_server(stack)) as api:
        for level in ("privileged", "baseline"):
            metadata = {"name": level, "labels": {"pod-security.kubernetes.io/enforce": level}}
            api.post("api/v1/namespaces", json={"metadata": metadata}).raise_for_status()
        yield dry_run


def pod_from(template):
    metadata = {**template["metadata"], "name": "pod"}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_core_kind_and_pod_is_accepted_with_no_warning(submit, variant):
    core = [item for item in objects_of(variant) if item["kind"] not in CUSTOM_KINDS]
    namespace = "privileged" if "rdma" in variant else "baseline"
    for item in (*core, *map(pod_from, pods_of(variant).values())):
        assert submit(item, namespace) is None


def test_the_dashboards_config_map_is_accepted(submit):
    assert [submit(item) for item in render("monitoring") if item["kind"] in ROUTES] == [None]


def test_the_server_does_refuse_mistakes(submit):
    pod = copy.deepcopy(pod_from(pods_of("agg")["worker"]))
    pod["spec"]["containers"][0]["livenesProbe"] = {}
    assert "unknown field" in submit(pod)
    assert "IPC_LOCK" in submit(pod_from(pods_of("disagg-rdma")["decode"]))


@pytest.mark.parametrize("variant", VARIANTS)
def test_workers_are_confined_and_have_time_to_drain(variant):
    assert set(workers_of(variant)) == (
        {"prefill", "decode"} if "disagg" in variant else {"worker"}
    )
    for pod in workers_of(variant).values():
        (sidecar,), (engine,) = pod["spec"]["initContainers"], pod["spec"]["containers"]
        assert (sidecar["name"], sidecar["restartPolicy"]) == ("runtime", "Always")
        assert sidecar["securityContext"]["readOnlyRootFilesystem"]
        assert "--host=127.0.0.1" in engine["args"]
        assert ("add" in engine["securityContext"]["capabilities"]) == ("rdma" in variant)
        drain = sum(int(arg.split("=")[1]) for arg in sidecar["args"] if arg.startswith("--drain"))
        assert 0 < drain <= pod["spec"]["terminationGracePeriodSeconds"] - 15


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_network_policy_covers_every_pod_and_the_monitor_every_worker(variant):
    def selected(selector):
        labels = {name: pod["metadata"]["labels"] for name, pod in pods_of(variant).items()}
        return {name for name in labels if selector["matchLabels"].items() <= labels[name].items()}

    policies = [item["spec"] for item in objects_of(variant) if item["kind"] == "NetworkPolicy"]
    assert [selected(p["podSelector"]) for p in policies] == [set(pods_of(variant)), {"frontend"}]
    (monitor,) = (item["spec"] for item in render("monitoring") if item["kind"] == "PodMonitor")
    assert selected(monitor["selector"]) == set(workers_of(variant))
    for pod in workers_of(variant).values():
        ports = [port["name"] for port in pod["spec"]["initContainers"][0]["ports"]]
        assert monitor["podMetricsEndpoints"][0]["port"] in ports
