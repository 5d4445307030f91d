"""The manifests in deploy/, as kustomize renders them."""

import subprocess
from functools import cache

import yaml

from tests.support.host import ROOT
from tests.support.services import program

VARIANTS = sorted(path.parent.name for path in ROOT.glob("deploy/kubernetes/*/kustomization.yaml"))


@cache
def render(folder):
    command = [program("kustomize", "conda-forge's kustomize"), "build", ROOT / "deploy" / folder]
    return list(yaml.safe_load_all(subprocess.check_output(command)))


def objects_of(variant):
    return render(f"kubernetes/{variant}")


def pods_of(variant):
    """Each pod template, by the name of its component or Deployment."""
    pods = {}
    for item in objects_of(variant):
        if item["kind"] == "Deployment":
            pods[item["metadata"]["name"].removeprefix("trtllm-")] = item["spec"]["template"]
        elif item["kind"] == "DynamoGraphDeployment":
            pods |= {part["name"]: part["podTemplate"] for part in item["spec"]["components"]}
    return pods


def workers_of(variant):
    return {name: pod for name, pod in pods_of(variant).items() if "initContainers" in pod["spec"]}


def config_map(variant, name):
    (found,) = (item for item in objects_of(variant) if item["metadata"]["name"] == name)
    return found["data"]
