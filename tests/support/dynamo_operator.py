"""Stands in for Dynamo's operator, which no package has. Written from its source for 1.6."""

import copy
import hashlib
import json
import math
import threading
from collections import Counter

from tests.support.manifests import container_of, templates_of

DISCOVERY_LABELS = {
    "nvidia.com/dynamo-discovery-backend": "kubernetes",
    "nvidia.com/dynamo-discovery-enabled": "true",
}
_WORKER_TYPES = ("worker", "prefill", "decode")
_MODEL_FLAGS = ("--served-model-name=", "--model-name=", "--model=", "--model-path=")
_PACE = "nvidia.com/deployment-rolling-update-max-"
# Grove and LeaderWorkerSet end a pod, and then start its successor.
_NO_SURGE = {"maxSurge": 0, "maxUnavailable": 1}


def under_grove(labels):
    """A pod's labels once the operator has added its own, and Grove has overwritten two."""
    return labels | {
        "nvidia.com/dynamo-graph-deployment-name": "trtllm",
        "app.kubernetes.io/part-of": "trtllm",
        "app.kubernetes.io/component": "pcs-podclique",
    }


def served_model_name(pod):
    """As the operator reads it for the planner: with no variable expanded."""
    words = container_of(pod, "runtime")["args"]
    return next(w.removeprefix(flag) for flag in _MODEL_FLAGS for w in words if w.startswith(flag))


def _inject(container, variables):
    """The template's own values win."""
    own = {entry["name"] for entry in container.setdefault("env", [])}
    for name, value in variables.items():
        if name not in own:
            field = {"valueFrom": {"fieldRef": {"fieldPath": value}}}
            entry = field if value.startswith("metadata.") else {"value": value}
            container["env"].append({"name": name, **entry})


def pace_of(template, replicas):
    def count(kind, rounded):
        text = template["metadata"].get("annotations", {}).get(_PACE + kind, "25%")
        return rounded(replicas * int(text[:-1]) / 100) if text.endswith("%") else int(text)

    unavailable = count("unavailable", math.floor)
    surge = count("surge", math.ceil) or int(not unavailable)
    return {"maxSurge": surge, "maxUnavailable": unavailable}


def next_counts(wanted, pace, old, new):
    """How many old and new workers a component has next. Each is a pair: asked for, and ready.
    It goes by this component alone, and waits for nothing but the pods' readiness."""
    least = wanted - pace["maxUnavailable"]
    dispensable = old[0] + min(new) - least
    unready_or_spare = max(old[0] - old[1], 0) + max(old[1] + new[1] - least, 0)
    room = max(wanted + pace["maxSurge"] - old[0] - new[0], 0)
    return max(old[0] - max(min(dispensable, unready_or_spare), 0), 0), min(wanted, new[0] + room)


class Operator:
    def __init__(self, namespace, *, has_grove=True):
        self.namespace = namespace
        self.dynamo_namespace = f"{namespace.name}-trtllm"
        self._route = f"apis/nvidia.com/v1beta1/namespaces/{namespace.name}"
        self._deployments = f"apis/apps/v1/namespaces/{namespace.name}/deployments"
        self._applied = {}
        # Settled when the graph is created.
        annotations = self.graph["metadata"].get("annotations", {})
        self.uses_grove = has_grove and annotations.get("nvidia.com/enable-grove") != "false"
        self._lock = threading.Lock()

    @property
    def graph(self):
        (graph,) = self.namespace.get("dynamographdeployments", "nvidia.com/v1beta1")
        return graph

    def component(self, name):
        return next(part for part in self.graph["spec"]["components"] if part["name"] == name)

    def run(self):
        """Makes a Deployment of each component. A change to any worker replaces all workers."""
        self.reconcile()
        self.namespace.repeat(self.reconcile)
        return self

    def start_pod(self, name, pod_name, **variables):
        """In place of `run`: a single pod of a component, with these variables over its own."""
        component = self.component(name.removesuffix("-follower"))
        self._add_service(component)
        pod = self._templates(component, "hash")[name]
        for container in [*pod["spec"].get("initContainers", ()), *pod["spec"]["containers"]]:
            container["env"] = [e for e in container.get("env", ()) if e["name"] not in variables]
            _inject(container, variables)
        pod["metadata"]["name"] = pod_name
        self.namespace.control_plane.create(f"{self.namespace.route}/pods", pod)
        return self.namespace.wait_until(
            lambda: next((p for p in self.namespace.pods() if p.name == pod_name), None), pod_name
        )

    def reconcile(self):
        with self._lock:
            graph = self.graph
            components = graph["spec"]["components"]
            workers = [templates_of(c) for c in components if c["type"] in _WORKER_TYPES]
            suffix = hashlib.sha256(json.dumps(workers).encode()).hexdigest()[:8]
            statuses = {part["name"]: self._deploy(part, suffix) for part in components}
            ready = all(
                statuses[c["name"]][key] == c["replicas"]
                for c in components
                for key in ("replicas", "updatedReplicas", "readyReplicas")
            )
            status = {
                "observedGeneration": graph["metadata"]["generation"],
                "conditions": [{"type": "Ready", "status": str(ready)}],
                "components": statuses,
            }
            if status != graph.get("status"):
                route = f"{self._route}/dynamographdeployments/trtllm/status"
                self.namespace.patch(route, {"status": status})

    def _apply(self, name, deployment):
        if name not in self._applied:
            self.namespace.control_plane.create(self._deployments, deployment)
        elif self._applied[name] != deployment:
            self.namespace.patch(f"{self._deployments}/{name}", deployment)
        self._applied[name] = deployment

    def _counts(self, name):
        found = self.namespace.api.get(f"{self._deployments}/{name}").json()["status"]
        keys = ("replicas", "updatedReplicas", "readyReplicas", "availableReplicas")
        return Counter({key: found.get(key, 0) for key in keys})

    def _state(self, names):
        names = [name for name in names if name in self._applied]
        asked = sum(self._applied[name]["spec"]["replicas"] for name in names)
        return asked, sum(self._counts(name)["availableReplicas"] for name in names)

    def _deploy(self, component, suffix):
        """Gives the component's status."""
        self._add_service(component)
        is_worker = component["type"] in _WORKER_TYPES
        templates = self._templates(component, suffix)
        replicas = component["replicas"]
        first = f"trtllm-{component['name']}"
        in_place = self.uses_grove or "multinode" in component
        pace = _NO_SURGE if in_place else pace_of(templates[component["name"]], replicas)
        ending = f"-{suffix}" if is_worker and not in_place else ""
        old = [n for n in self._applied if ending and n[:-9] == first and n != first + ending]
        if (before := self._state(old))[0]:
            kept, replicas = next_counts(replicas, pace, before, self._state([first + ending]))
            for name in old:
                spec = self._applied[name]["spec"]
                count = min(kept, spec["replicas"])
                self._apply(name, self._applied[name] | {"spec": spec | {"replicas": count}})
                kept -= count
        for part, template in templates.items():
            selector = {"nvidia.com/selector": (name := f"trtllm-{part}{ending}")}
            template["metadata"]["labels"] |= selector
            spec = {
                "selector": {"matchLabels": selector},
                "template": template,
                "replicas": replicas,
                "strategy": {"rollingUpdate": pace},
            }
            self._apply(name, {"metadata": {"name": name}, "spec": spec})
        counts = self._counts(first + ending)
        for name in old:
            counts.update({**self._counts(name), "updatedReplicas": 0})
        status = {"componentKind": "Deployment", **counts}
        if not is_worker:
            return status
        leader = templates[component["name"]]
        gpus = int(container_of(leader, "main")["resources"]["limits"]["nvidia.com/gpu"])
        gpus *= component.get("multinode", {}).get("nodeCount", 1)
        return status | {
            "servedModelName": served_model_name(leader),
            "runtimeNamespace": f"{self.dynamo_namespace}-{suffix}",
            "gpusPerEngine": gpus,
            "gpusPerReplica": gpus,
        }

    def _add_service(self, component):
        name = component["name"]
        port = 8000 if name == "frontend" else 9090
        spec = {"selector": {"nvidia.com/dynamo-component": name}, "ports": [{"port": port}]}
        metadata = {"name": f"trtllm-{name}", "labels": DISCOVERY_LABELS}
        route = f"{self.namespace.route}/services"
        if self.namespace.api.get(f"{route}/trtllm-{name}").status_code == 404:
            self.namespace.control_plane.create(route, {"metadata": metadata, "spec": spec})

    def _templates(self, component, suffix):
        name = component["name"]
        variables = {
            "DYN_NAMESPACE": self.dynamo_namespace,
            "DYN_COMPONENT": component["type"],
            "DYN_DISCOVERY_BACKEND": "kubernetes",
            "DYN_PARENT_DGD_K8S_NAME": "trtllm",
            "DYN_PARENT_DGD_K8S_NAMESPACE": self.namespace.name,
            "POD_NAME": "metadata.name",
            "POD_NAMESPACE": "metadata.namespace",
            "POD_UID": "metadata.uid",
        }
        if component["type"] == "frontend":
            variables["DYN_NAMESPACE_PREFIX"] = self.dynamo_namespace
        if component["type"] in _WORKER_TYPES:
            variables["DYN_NAMESPACE_WORKER_SUFFIX"] = suffix
        templates = copy.deepcopy(templates_of(component))
        for rank, pod in enumerate(templates.values()):
            pod["metadata"]["labels"] = under_grove(pod["metadata"]["labels"]) | {
                "nvidia.com/dynamo-component": name,
                "nvidia.com/dynamo-namespace": self.dynamo_namespace,
            }
            _inject(container_of(pod, "runtime") or container_of(pod, "main"), variables)
            if "multinode" in component:
                # One engine of two nodes. The fake one plays both in the leader's pod.
                pod["spec"]["hostname"] = f"{name}-wkr-0" if rank else f"{name}-ldr-0"
                nodes = {
                    "DYNAMO_RANK": str(rank),
                    "DYNAMO_LEADER_ADDRESS": f"{name}-ldr-0.trtllm",
                    "STAND_IN_FOLLOWER": f"{name}-wkr-0:30001",
                }
                _inject(container_of(pod, "main"), nodes)
        return templates
