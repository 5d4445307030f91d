"""The manifests in deploy/, as kustomize renders them."""

import os
import subprocess
from functools import cache

import pytest
import yaml

from tests.support.host import ROOT
from tests.support.releases import LAST_RELEASE
from tests.support.services import program

KUBERNETES = ROOT / "deploy/kubernetes"
# The folders that render by themselves. `example` is an overlay with every component.
VARIANTS = sorted({p.parent.name for p in KUBERNETES.glob("*/kustomization.yaml")} - {"assemble"})
COMPONENTS = sorted(path.name for path in (KUBERNETES / "components").iterdir())


def render(folder):
    command = [program("kustomize", "conda-forge's kustomize"), "build", folder]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return list(yaml.load_all(done.stdout, yaml.CSafeLoader))


@cache
def objects_of(variant):
    return render(KUBERNETES / variant)


def write_overlay(
    folder,
    resource,
    components=(),
    variables=None,
    files=None,
    root=KUBERNETES,
    planner=(),
    **fields,
):
    """As a user writes one. `resource` is a base or a variant."""

    def relative(path):
        return os.path.relpath(root / path, folder)

    folder.mkdir(exist_ok=True)
    for name, text in (files or {}).items():
        (folder / name).write_text(text)
    literals = [f"{name}={value}" for name, value in (variables or {}).items()]
    overlay = {
        "resources": [relative(resource)],
        "components": [relative(f"components/{name}") for name in components],
        "configMapGenerator": [
            {"name": "trtllm-model", "behavior": "merge", "literals": literals},
            {"name": "trtllm-engine", "behavior": "merge", "files": list(files or ())},
            {"name": "trtllm-planner", "behavior": "merge", "literals": list(planner)},
        ],
        "transformers": [relative("assemble")],
        **fields,
    }
    (folder / "kustomization.yaml").write_text(yaml.safe_dump(overlay))
    return folder


def deployment_patch(name, spec):
    head = {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": f"trtllm-{name}"}}
    return {"patch": yaml.safe_dump({**head, "spec": spec})}


def gpus_patch(name, count):
    engine = {"name": "main", "resources": {"limits": {"nvidia.com/gpu": count}}}
    return deployment_patch(name, {"template": {"spec": {"containers": [engine]}}})


def settling_patch(seconds):
    """A worker's pod would become ready only 20 s after it is listed."""
    probe = {"httpGet": {"path": f"/ready?after={seconds}"}}
    spec = {
        "template": {"spec": {"initContainers": [{"name": "runtime", "readinessProbe": probe}]}}
    }
    return deployment_patch("any", spec) | {
        "target": {"labelSelector": "trtllm-sidecar/part=worker", "kind": "Deployment"}
    }


def released_manifests(folder):
    """deploy/kubernetes as the last release has it."""
    command = ["git", "-C", ROOT, "archive", LAST_RELEASE, "deploy"]
    archive = subprocess.run(command, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout lacks the commit {LAST_RELEASE}; fetch the whole history")
    subprocess.run(["tar", "--extract", "--directory", folder], input=archive.stdout, check=True)
    return folder / "deploy/kubernetes"


def of_kind(objects, kind):
    return [item for item in objects if item["kind"] == kind]


def templates_of(component):
    """A graph component's pod templates, by name."""
    name = component["name"]
    if "roles" not in component:
        return {name: component["podTemplate"]}
    roles = {role["name"]: role["podTemplate"] for role in component["roles"]}
    return {name: roles["leader"], f"{name}-follower": roles["worker"]}


def pods_of(objects):
    """Each pod template, by the name of its component or workload."""
    pods = {}
    for item in objects:
        if item["kind"] in ("Deployment", "StatefulSet"):
            pods[item["metadata"]["name"].removeprefix("trtllm-")] = item["spec"]["template"]
        elif item["kind"] == "Job":
            pods["download"] = item["spec"]["template"]
        elif item["kind"] == "DynamoGraphDeployment":
            for component in item["spec"]["components"]:
                pods |= templates_of(component)
    return pods


def workers_of(objects):
    pods = pods_of(objects)
    return {name: pods[name] for name in ("worker", "prefill", "decode") if name in pods}


def container_of(pod, name):
    containers = [*pod["spec"].get("initContainers", ()), *pod["spec"]["containers"]]
    return next((container for container in containers if container["name"] == name), None)


def selects(selector, labels):
    def holds(rule):
        assert rule["operator"] in ("Exists", "In")
        return rule["key"] in labels and labels[rule["key"]] in rule.get("values", labels.values())

    exact = selector.get("matchLabels", {}).items() <= labels.items()
    return exact and all(map(holds, selector.get("matchExpressions", ())))
