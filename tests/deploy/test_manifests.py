"""A real Kubernetes API server judges the manifests. No pod runs here."""

import ast
import copy
import itertools
import json
import random
import re
import subprocess
from contextlib import closing

import pytest

from sidecar.tools.up.commands import FRONTEND_VARIABLES
from sidecar.worker.config import SETTINGS
from tests.support.cluster import ControlPlane
from tests.support.dynamo_operator import pace_of, served_model_name, under_grove
from tests.support.host import ROOT
from tests.support.manifests import (
    COMPONENTS,
    KUBERNETES,
    VARIANTS,
    container_of,
    deployment_patch,
    gpus_patch,
    objects_of,
    of_kind,
    pods_of,
    released_manifests,
    render,
    selects,
    workers_of,
    write_overlay,
)
from tests.support.releases import VERSION
from tests.support.services import program
from tests.support.stack import Stack

NEED_THE_OPERATOR = ["disaggregated", "multinode", "multinode-prefill", "planner"]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("api")) as stack:
        plane = ControlPlane(stack, controllers=None)
        with closing(plane.api):
            yield plane


def as_pod(name, template):
    metadata = {**template["metadata"], "name": name}
    spec = copy.deepcopy(template["spec"])
    if name == "discovery":  # its StatefulSet adds this one
        spec["volumes"] = [{"name": "data", "emptyDir": {}}]
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def submit(cluster, objects, security="baseline"):
    """With each pod too, since the operator's kind hides them. A warning is a failure."""
    pods = [as_pod(name, template) for name, template in pods_of(objects).items()]
    items = copy.deepcopy([*objects, *pods])
    for item in items:
        item["metadata"].pop("namespace", None)
    namespace = f"--namespace={cluster.new_namespace(security)}"
    cluster.kubectl("create", namespace, "--dry-run=server", "--filename=-", objects=items)


def graph_of(objects):
    (graph,) = of_kind(objects, "DynamoGraphDeployment")
    return {component["name"]: component for component in graph["spec"]["components"]}


@pytest.mark.exhaustive
@pytest.mark.parametrize("variant", VARIANTS)
def test_every_object_and_pod_is_accepted_with_no_warning(cluster, variant):
    has_rdma = variant in ("disagg-rdma", "example")
    submit(cluster, objects_of(variant), "privileged" if has_rdma else "baseline")


@pytest.mark.exhaustive
def test_every_pod_but_an_engines_meets_the_restricted_standard(cluster, tmp_path):
    plain = render(write_overlay(tmp_path, "bases/plain", ["model-cache"]))
    pods = {**pods_of(objects_of("example")), **pods_of(plain)}
    others = {name: pod for name, pod in pods.items() if not container_of(pod, "runtime")}
    assert set(others) == {"frontend", "planner", "download", "discovery"}
    others["operator-frontend"] = pods_of(objects_of("example"))["frontend"]
    # So do a worker's other containers.
    worker = copy.deepcopy(pods["worker"])
    worker["spec"]["containers"] = [worker["spec"]["initContainers"].pop(0)]
    submit(cluster, list(itertools.starmap(as_pod, (others | {"w": worker}).items())), "restricted")
    with pytest.raises(AssertionError, match='container "main" must'):
        submit(cluster, [as_pod("worker", pods["worker"])], "restricted")


@pytest.mark.exhaustive
def test_the_example_has_every_component_and_kubectl_renders_it_alike(cluster):
    text = (KUBERNETES / "example/kustomization.yaml").read_text()
    assert sorted(re.findall(r"components/(.*)", text)) == COMPONENTS
    command = [program("kustomize", ""), "build", KUBERNETES / "example"]
    assert cluster.kubectl("kustomize", command[-1]) == subprocess.check_output(command, text=True)


@pytest.mark.exhaustive
@pytest.mark.parametrize("component", COMPONENTS)
def test_each_component_stands_alone(cluster, tmp_path, component):
    needed = ["disaggregated"] if component == "multinode-prefill" else []
    objects = render(write_overlay(tmp_path, "bases/operator", [*needed, component]))
    assert objects != objects_of("disagg" if needed else "agg")
    submit(cluster, objects, "privileged" if component == "rdma" else "baseline")


@pytest.mark.exhaustive
def test_plain_takes_all_components_that_need_no_operator_and_refuses_the_rest(cluster, tmp_path):
    usable = [name for name in COMPONENTS if name not in NEED_THE_OPERATOR]
    submit(cluster, render(write_overlay(tmp_path, "bases/plain", usable)), "privileged")
    for name in NEED_THE_OPERATOR:
        with pytest.raises(AssertionError, match="DynamoGraphDeployment"):
            render(write_overlay(tmp_path, "bases/plain", [name]))


def test_the_order_of_components_does_not_matter(tmp_path):
    def unordered(value, key=None):
        if isinstance(value, dict):
            return {name: unordered(item, name) for name, item in value.items()}
        if key in ("env", "volumes", "volumeMounts"):
            return sorted(value, key=str)
        return list(map(unordered, value)) if isinstance(value, list) else value

    orders = [COMPONENTS, COMPONENTS[::-1], random.Random(1).sample(COMPONENTS, len(COMPONENTS))]
    results = [render(write_overlay(tmp_path, "bases/operator", order)) for order in orders]
    for one, other in itertools.pairwise(results):
        assert unordered(sorted(one, key=str)) == unordered(sorted(other, key=str))
    for name in ("prefill", "decode", "decode-follower"):
        first_containers = pods_of(results[0])[name]["spec"]["initContainers"]
        assert [container["name"] for container in first_containers] == [
            "wait-for-model",
            "runtime",
        ]


def test_an_overlays_settings_reach_every_place_that_needs_them():
    objects = objects_of("example")
    graph = graph_of(objects)
    assert {name: part.get("replicas") for name, part in graph.items()} == {
        "frontend": 2,
        "prefill": 2,
        "decode": None,
        "planner": 1,
    }
    for name, gpus, memory in (("prefill", "2", "16Gi"), ("decode", "8", "64Gi")):
        assert (graph[name]["sharedMemorySize"], graph[name]["multinode"]) == (
            memory,
            {"nodeCount": 2},
        )
        for pod in (pods_of(objects)[name], pods_of(objects)[f"{name}-follower"]):
            assert pod["metadata"]["annotations"]["trtllm-sidecar/gpus"] == gpus
            assert served_model_name(pod) == "Qwen/Qwen3-235B-A22B-FP8"
    assert set(re.findall(r"'image': '(\S*trtllm-sidecar.*?)'", str(objects))) == {
        f"registry.example.com/trtllm-sidecar:{VERSION}"
    }
    (rules,) = of_kind(objects, "PrometheusRule")
    for rule in rules["spec"]["groups"][0]["rules"]:
        link = f"https://git.example.com/trtllm-sidecar/docs/alerts.md#{rule['alert'].lower()}"
        assert rule["annotations"]["runbook_url"] == link


@pytest.mark.exhaustive
@pytest.mark.parametrize("base", ["operator", "plain"])
@pytest.mark.parametrize(("given", "name"), [("", "/models/m"), ("org/chat", "org/chat"), (7, "7")])
def test_the_operator_reads_the_name_that_clients_ask_for(cluster, tmp_path, base, given, name):
    variables = {"MODEL": "/models/m", "DYN_SERVED_MODEL_NAME": given}
    objects = render(write_overlay(tmp_path, f"bases/{base}", ["model-cache"], variables))
    assert served_model_name(pods_of(objects)["worker"]) == name
    submit(cluster, objects)


@pytest.mark.exhaustive
def test_each_overlay_in_the_manual_is_accepted(cluster, tmp_path):
    page = (ROOT / "docs/howto/kubernetes.md").read_text()
    text, two_roles, *additions = re.findall(r"```yaml\n(.*?)```", page, re.DOTALL)
    (tmp_path / "trtllm-sidecar").symlink_to(ROOT)
    (folder := tmp_path / "my-model").mkdir()
    (folder / "engine.yaml").write_text("stream_interval: 4")
    (folder / "template.jinja").write_text("{{ messages }}")
    results = []
    for addition in ("", *additions):
        # As a reader would paste it: below the key that its comment names.
        key = addition and re.match(r"# Under (\w+):\n", addition)[1] + ":\n"
        text = text if key in text else text + key
        text = text.replace(key, key + addition, 1)
        (folder / "kustomization.yaml").write_text(text)
        submit(cluster, objects := render(folder))
        assert objects not in results
        assert served_model_name(pods_of(objects)["worker"]) == "Qwen/Qwen3-8B"
        results.append(objects)
    assert len(results) > 4
    for role in ("prefill", "decode"):
        (folder / f"{role}.yaml").write_text("stream_interval: 4")
    (folder / "kustomization.yaml").write_text(two_roles)
    submit(cluster, objects := render(folder))
    assert [graph_of(objects)[role]["replicas"] for role in ("prefill", "decode")] == [2, 4]


def test_what_kustomize_renames_is_renamed_in_the_operators_pods_too(tmp_path):
    names = "hf-token-secret", "trtllm-pull-secret", "mpi-run-ssh-secret"
    secrets = [{"name": name, "literals": ["a=b"]} for name in names]
    components = ["model-cache", "multinode"]
    fields = {"secretGenerator": secrets, "namePrefix": "a-"}
    objects = render(write_overlay(tmp_path, "bases/operator", components, **fields))
    pattern = r"'(?:name|secretName|claimName)': '((?:a-)?(?:trtllm|hf|mpi)-.*?)'"
    named = set(re.findall(pattern, str(pods_of(objects))))
    assert len(named) == 7
    assert named <= {item["metadata"]["name"] for item in objects}


@pytest.mark.exhaustive
def test_one_role_can_span_nodes_while_the_other_does_not(cluster, tmp_path):
    four = {"template": {"metadata": {"annotations": {"trtllm-sidecar/nodes": "4"}}}}
    patches = [deployment_patch("worker", four), gpus_patch("prefill", 4)]
    components = ["disaggregated", "multinode"]
    objects = render(write_overlay(tmp_path, "bases/operator", components, patches=patches))
    submit(cluster, objects)
    assert graph_of(objects)["decode"]["multinode"] == {"nodeCount": 4}
    assert set(pods_of(objects)) == {"frontend", "prefill", "decode", "decode-follower"}


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_config_map_that_a_pod_names_is_there(variant):
    named = re.findall(r"'configMap(?:Ref)?': \{'name': '(.*?)'", str(pods_of(objects_of(variant))))
    present = {item["metadata"]["name"] for item in of_kind(objects_of(variant), "ConfigMap")}
    assert set() < set(named) <= present


@pytest.mark.exhaustive
@pytest.mark.parametrize("variant", sorted(set(VARIANTS) - {"example"}))
def test_an_installation_of_the_release_takes_the_new_manifests(cluster, tmp_path, variant):
    namespace = f"--namespace={cluster.new_namespace()}"
    released = released_manifests(tmp_path)
    cluster.kubectl("apply", namespace, "--kustomize", released / variant)
    applied = cluster.kubectl("apply", namespace, "--kustomize", KUBERNETES / variant)
    assert re.search("configured|unchanged", applied)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("before", "after", "complaint"),
    [
        ([], ["planner"], "no component can be added"),
        ([], ["disaggregated"], "no component can be added"),
        ([], ["multinode"], "number of nodes"),
        (["planner"], [], "no component can be added"),
    ],
)
def test_a_live_graph_keeps_its_components_and_nodes(cluster, tmp_path, before, after, complaint):
    apply = "apply", f"--namespace={cluster.new_namespace()}", "--kustomize"
    cluster.kubectl(*apply, write_overlay(tmp_path, "bases/operator", before))
    with pytest.raises(AssertionError, match=complaint):
        cluster.kubectl(*apply, write_overlay(tmp_path, "bases/operator", after))


@pytest.mark.exhaustive
def test_dynamos_images_may_be_named_by_digest(cluster, tmp_path):
    names = (f"nvcr.io/nvidia/ai-dynamo/dynamo-{part}" for part in ("frontend", "planner"))
    images = [{"name": name, "digest": f"sha256:{'0' * 64}"} for name in names]
    objects = render(write_overlay(tmp_path, "bases/operator", ["planner"], images=images))
    submit(cluster, objects)
    del graph_of(objects)["planner"]["runtimeVersionOverride"]
    with pytest.raises(AssertionError, match="needs runtimeVersionOverride"):
        submit(cluster, objects)


@pytest.mark.exhaustive
@pytest.mark.parametrize("components", [["planner"], ["planner", "disaggregated"]], ids=str)
def test_a_server_side_apply_leaves_the_planners_counts_alone(cluster, tmp_path, components):
    def apply(length, *options):
        write_overlay(tmp_path, "bases/operator", components, {"CONTEXT_LENGTH": length})
        cluster.kubectl("apply", f"--namespace={name}", "--kustomize", tmp_path, *options)
        parts = cluster.api.get(route).json()["spec"]["components"]
        return {part["replicas"] for part in parts[1:-1]}

    name = cluster.new_namespace()
    route = f"apis/nvidia.com/v1beta1/namespaces/{name}/dynamographdeployments/trtllm"
    # The first apply may have been made without the flag.
    assert apply(1000) == {1}
    # As the planner does it.
    scaling = [
        {"op": "add", "path": f"/spec/components/{place + 1}/replicas", "value": 5}
        for place in range(len(components))
    ]
    headers = {"content-type": "application/json-patch+json"}
    cluster.api.patch(route, content=json.dumps(scaling), headers=headers).raise_for_status()
    assert apply(2000, "--server-side", "--force-conflicts") == {5}
    assert apply(3000, "--server-side") == {5}
    assert apply(4000) == {1}


@pytest.mark.parametrize(
    ("components", "counts", "planner", "grove"),
    [
        ([], {}, [], "false"),
        (["disaggregated"], {"worker": 2, "prefill": 2}, [], "false"),
        (["planner", "disaggregated"], {}, ["MIN_WORKERS=2"], "false"),
        (["multinode"], {}, [], None),
    ],
)
def test_workers_are_found_by_their_containers_and_only_several_nodes_use_grove(
    tmp_path, components, counts, planner, grove
):
    replicas = [{"name": f"trtllm-{name}", "count": count} for name, count in counts.items()]
    objects = render(
        write_overlay(tmp_path, "bases/operator", components, planner=planner, replicas=replicas)
    )
    (graph,) = of_kind(objects, "DynamoGraphDeployment")
    pods = pods_of(objects)
    assert graph["metadata"]["annotations"].get("nvidia.com/enable-grove") == grove
    variables = container_of(pods["frontend"], "main")["env"]
    modes = [entry["value"] for entry in variables if entry["name"] == "DYN_KUBE_DISCOVERY_MODE"]
    assert modes == ["container"]
    for pod in workers_of(objects).values():
        assert pace_of(pod, 8) == {"maxSurge": 1, "maxUnavailable": 0}
        assert (
            container_of(pod, "runtime")["readinessProbe"]["httpGet"]["path"] == "/ready?after=20"
        )


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("kind", "name", "path", "value"),
    [
        ("Deployment", "trtllm-frontend", "/spec/template/metadata/annotations", {"a": "b"}),
        ("DynamoGraphDeployment", "trtllm", "/metadata/annotations", {"a": "b"}),
        ("Deployment", "trtllm-frontend", "/spec/template/spec/containers/0/env/1/value", "77"),
        ("Deployment", "trtllm-worker", "/spec/template/spec/initContainers/0/env/1/value", "77"),
    ],
)
def test_a_json_patch_for_the_release_has_the_same_effect(
    cluster, tmp_path, kind, name, path, value
):
    patch = json.dumps([{"op": "add", "path": path, "value": value}])
    patches = [{"target": {"kind": kind, "name": name}, "patch": patch}]
    old, new = (
        render(write_overlay(tmp_path / "overlay", "bases/operator", root=root, patches=patches))
        for root in (released_manifests(tmp_path), KUBERNETES)
    )
    submit(cluster, new)
    effect = r"'a': 'b'|'name': '\w+', 'value': '77'"
    assert re.findall(effect, str(new)) == re.findall(effect, str(old)) != []


@pytest.mark.exhaustive
def test_a_new_model_gets_a_new_download_job(cluster, tmp_path):
    namespace = f"--namespace={cluster.new_namespace()}"
    for model in ("one", "two"):
        write_overlay(tmp_path, "bases/plain", ["model-cache"], {"MODEL": model})
        cluster.kubectl("apply", namespace, "--kustomize", tmp_path)
    assert len(cluster.kubectl("get", namespace, "jobs", "--output=name").split()) == 2


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("'livenessProbe'", "'livenesProbe'", "unknown field"),
        ("'sharedMemorySize'", "'sharedMemory'", "unknown field"),
        ("'name': 'main'", "'name': 'engine'", "must be named main"),
        ("'1.6.1'", "'1.6'", "runtimeVersionOverride"),
        ("'drop': ['NET_RAW']", "'add': ['IPC_LOCK']", "IPC_LOCK"),
    ],
)
def test_the_server_does_refuse_mistakes(cluster, old, new, complaint):
    with pytest.raises(AssertionError, match=complaint):
        submit(cluster, ast.literal_eval(str(objects_of("agg")).replace(old, new)))


@pytest.mark.parametrize("variant", VARIANTS)
def test_workers_are_confined_and_have_time_to_drain(variant):
    workers = workers_of(objects_of(variant))
    assert set(workers) == ({"worker"} if re.match("agg|plain", variant) else {"prefill", "decode"})
    for pod in workers.values():
        sidecar = container_of(pod, "runtime")
        assert sidecar["securityContext"]["readOnlyRootFilesystem"]
        assert "--host=127.0.0.1" in container_of(pod, "main")["args"]
        assert "$(" not in served_model_name(pod)
        drain = sum(int(SETTINGS[f"drain_{name}_secs"].default) for name in ("grace", "timeout"))
        assert drain <= pod["spec"]["terminationGracePeriodSeconds"] - 15


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_selector_matches_its_pods_also_under_grove(tmp_path, variant):
    def labels_of(objects):
        relabel = dict if variant == "plain" else under_grove
        return {name: relabel(pod["metadata"]["labels"]) for name, pod in pods_of(objects).items()}

    def selected(selector):
        return {name for name, labels in labels_of(objects).items() if selects(selector, labels)}

    def by_name(kind, key):
        return {item["metadata"]["name"]: item["spec"][key] for item in of_kind(objects, kind)}

    objects = [*objects_of(variant), *render(ROOT / "deploy/monitoring")]
    pods = pods_of(objects)
    workers = set(workers_of(objects))
    followers = {name for name in pods if name.endswith("-follower")}
    selectors = {
        f"{kind} {name}": selector
        for kind in ("PodDisruptionBudget", "PodMonitor", "NetworkPolicy")
        for name, selector in by_name(kind, "podSelector" if "Net" in kind else "selector").items()
    }
    assert {name: selected(selector) for name, selector in selectors.items()} == {
        "NetworkPolicy trtllm-sidecar": set(pods),
        "NetworkPolicy trtllm-sidecar-clients": {"frontend"},
        "PodMonitor trtllm-sidecar": workers | followers,
        "PodMonitor trtllm-frontend": {"frontend"},
        "PodDisruptionBudget trtllm-frontend": {"frontend"},
        "PodDisruptionBudget trtllm-worker": workers | followers,
        **({"PodDisruptionBudget trtllm-discovery": {"discovery"}} if variant == "plain" else {}),
    }
    for name, selector in by_name("Service", "selector").items():
        assert selected({"matchLabels": selector}) == {name.removeprefix("trtllm-")}
    for name, pod in pods.items():
        assert pod["spec"]["imagePullSecrets"]
        for spread in pod["spec"].get("topologySpreadConstraints", ()):
            assert name in selected(spread["labelSelector"]) | followers

    (peer,) = by_name("NetworkPolicy", "ingress")["trtllm-sidecar"][0]["from"]
    assert selected(peer["podSelector"]) == set(pods)
    if variant != "example":
        for labels in labels_of(render(released_manifests(tmp_path) / variant)).values():
            assert selects(peer["podSelector"], labels)


def test_the_frontends_have_the_variables_that_up_gives_its_own():
    (frontend,) = pods_of(objects_of("agg"))["frontend"]["spec"]["containers"]
    variables = {entry["name"]: entry.get("value") for entry in frontend["env"]}
    assert FRONTEND_VARIABLES.items() <= variables.items()
