"""A real Kubernetes API server and EndpointSlice controller, and a test in the kubelet's part."""

import itertools
import json
import subprocess
import threading
import time

import httpx

from tests.support.manifests import pods_of
from tests.support.pods import Pod
from tests.support.ports import free_port
from tests.support.services import program, start_etcd
from tests.support.stack import flags, http
from tests.support.waiting import wait_until

PACKAGE = "conda-forge's kubernetes-server"
# What Dynamo's operator puts on the Service of each component.
DISCOVERY_LABELS = {
    "nvidia.com/dynamo-discovery-backend": "kubernetes",
    "nvidia.com/dynamo-discovery-enabled": "true",
}
METADATA_CRD = {
    "metadata": {"name": "dynamoworkermetadatas.nvidia.com"},
    "spec": {
        "group": "nvidia.com",
        "scope": "Namespaced",
        "names": {"kind": "DynamoWorkerMetadata", "plural": "dynamoworkermetadatas"},
        "versions": [
            {
                "name": "v1alpha1",
                "served": True,
                "storage": True,
                "schema": {
                    "openAPIV3Schema": {
                        "type": "object",
                        "x-kubernetes-preserve-unknown-fields": True,
                    }
                },
            }
        ],
    },
}
_numbers = itertools.count(1)


def start_api_server(stack):
    """Gives a client of it."""
    server = program("kube-apiserver", PACKAGE)
    port = free_port()
    (stack.folder / "tokens.csv").write_text("test,test,1,system:masters\n")
    key = ["openssl", "genrsa", "-out", stack.folder / "key.pem", "2048"]
    subprocess.run(key, check=True, capture_output=True)
    options = flags(
        etcd_servers=start_etcd(stack)["ETCD_ENDPOINTS"],
        bind_address="127.0.0.1",
        advertise_address="127.0.0.1",
        endpoint_reconciler_type="none",
        secure_port=port,
        cert_dir="certificates",
        token_auth_file="tokens.csv",
        service_account_key_file="key.pem",
        service_account_signing_key_file="key.pem",
        service_account_issuer="test",
        service_cluster_ip_range="10.0.0.0/24",
        disable_admission_plugins="ServiceAccount",
    )
    process = stack.run("api", [server, *options])
    api = httpx.Client(
        base_url=f"https://127.0.0.1:{port}",
        headers={"authorization": "Bearer test"},
        verify=False,
        trust_env=False,
        timeout=30,
    )

    def ready():
        assert process.popen.poll() is None, process.log[-3000:]
        try:
            return api.get("readyz").is_success
        except httpx.TransportError:
            return False

    wait_until(ready, "the API server", 120)
    return api


class ControlPlane:
    def __init__(self, stack):
        self.api = start_api_server(stack)
        self.kubeconfig = stack.folder / "kubeconfig"
        server = {"server": str(self.api.base_url), "insecure-skip-tls-verify": True}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": "test"}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        }
        self.kubeconfig.write_text(json.dumps(config))
        self.create("apis/apiextensions.k8s.io/v1/customresourcedefinitions", METADATA_CRD)
        self.create("api/v1/nodes", {"metadata": {"name": "node"}})
        options = flags(
            kubeconfig=self.kubeconfig,
            controllers="endpointslice",
            leader_elect="false",
            secure_port=0,
        )
        manager = stack.run("controllers", [program("kube-controller-manager", PACKAGE), *options])
        manager.wait_for_log("Starting endpoint slice controller")
        wait_until(lambda: self.api.get("apis/nvidia.com/v1alpha1").is_success, "the custom kind")

    def create(self, route, item):
        reply = self.api.post(route, json=item)
        assert reply.is_success, reply.text
        return reply.json()


class Namespace:
    """One deployment of a variant, with the Service and variables that the operator would add."""

    def __init__(self, control_plane, stack, variant):
        self.control_plane, self.stack, self.variant = control_plane, stack, variant
        self.api = control_plane.api
        self.name = f"test-{next(_numbers)}"
        self.route = f"api/v1/namespaces/{self.name}"
        self.kubelets = []
        control_plane.create("api/v1/namespaces", {"metadata": {"name": self.name}})
        self.create_service()

    def create_service(self):
        selector = pods_of(self.variant)["frontend"]["metadata"]["labels"]
        spec = {
            "selector": {key: value for key, value in selector.items() if value != "frontend"},
            "ports": [{"name": "system", "port": 9090}],
        }
        metadata = {"name": "discovery", "labels": DISCOVERY_LABELS}
        self.control_plane.create(f"{self.route}/services", {"metadata": metadata, "spec": spec})

    def set_service_labels(self, labels):
        patch = {"metadata": {"labels": {key: labels.get(key) for key in DISCOVERY_LABELS}}}
        self.patch(f"{self.route}/services/discovery", patch)

    def patch(self, route, patch):
        headers = {"content-type": "application/merge-patch+json"}
        self.api.patch(route, content=json.dumps(patch), headers=headers).raise_for_status()

    def create_pod(self, name, template):
        """Gives the variables that point Dynamo at the cluster."""
        pod = {
            "metadata": {**template["metadata"], "name": name},
            "spec": {**template["spec"], "nodeName": "node"},
        }
        created = self.control_plane.create(f"{self.route}/pods", pod)
        return {
            "DYN_DISCOVERY_BACKEND": "kubernetes",
            "DYN_NAMESPACE": self.name,
            "KUBECONFIG": str(self.control_plane.kubeconfig),
            "POD_NAME": name,
            "POD_NAMESPACE": self.name,
            "POD_UID": created["metadata"]["uid"],
        }

    def set_status(self, name, address, *, ready):
        status = {
            "phase": "Running",
            "podIP": address,
            "podIPs": [{"ip": address}],
            "conditions": [{"type": "Ready", "status": str(ready)}],
        }
        self.patch(f"{self.route}/pods/{name}/status", {"status": status})

    def frontend(self):
        template = pods_of(self.variant)["frontend"]
        theirs = {e["name"]: e.get("value") for e in template["spec"]["containers"][0]["env"]}
        variables = self.create_pod("frontend", template)
        self.set_status("frontend", _pod_address(), ready=True)
        return self.stack.frontend(
            variables,
            router_mode=theirs.get("DYN_ROUTER_MODE", "round-robin"),
            migration_limit=theirs["DYN_MIGRATION_LIMIT"],
        )

    def worker(self, component, **variables):
        self.kubelets.append(kubelet := Kubelet(self, component, variables))
        return kubelet

    def close(self):
        for kubelet in self.kubelets:
            kubelet.stop()
        assert [failure for kubelet in self.kubelets for failure in kubelet.failures] == []


def _pod_address():
    """Only a record, from the range for documentation. Dynamo dials the address in its own."""
    return f"192.0.2.{next(_numbers) % 250 + 1}"


class Probe:
    def __init__(self, pod, container, kind):
        self._pod, self._container, self._kind = pod, container, kind
        self._spec = container[f"{kind}Probe"]
        self._due, self._failures = 0, 0
        self.passing = kind == "liveness"

    def run_if_due(self):
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + self._spec["periodSeconds"]
            passed = self._pod.passes(self._container, self._kind)
            self._failures = 0 if passed else self._failures + 1
            self.passing = passed or (
                self.passing and self._failures < self._spec["failureThreshold"]
            )
        return self.passing


class Kubelet:
    """Runs one pod on a thread: its containers in order, and its probes at their own periods."""

    def __init__(self, namespace, component, variables):
        self.namespace = namespace
        self.pod = Pod(namespace.stack, namespace.variant, component)
        self.ready = False
        self.failures = []
        self.admin_url = f"http://127.0.0.1:{(admin_port := free_port())}"
        self._variables = {
            **namespace.create_pod(self.pod.name, self.pod.template),
            "DYN_COMPONENT": component,
            "DYN_NAMESPACE_WORKER_SUFFIX": "hash",
            "STAND_IN_ADMIN_PORT": str(admin_port),
            # A prefill would stay 30 s after its last handoff.
            "DYN_PREFILL_DRAIN_TIMEOUT_S": "2",
            **variables,
        }
        self._address = _pod_address()
        self._readiness = Probe(self.pod, self.pod.sidecar, "readiness")
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    @property
    def status(self):
        return http.get(f"http://127.0.0.1:{self.pod.ports['9091']}/status").json()

    @property
    def calls(self):
        return http.get(f"{self.admin_url}/state").json()["calls"]

    def wait_ready(self, ready=True):
        def reached():
            assert self.failures == []
            return self.ready == ready

        wait_until(reached, f"pod {self.pod.name}; see {self.pod.stack.folder}", 150)
        return self

    def mark_unready(self):
        """As if the readiness probe had already failed often enough."""
        self._readiness.passing = False
        self.wait_ready(False)

    def delete(self):
        """As `kubectl delete` does: the hook, then the engine, then the sidecar."""
        route = f"{self.namespace.route}/pods/{self.pod.name}"
        self.namespace.api.delete(route).raise_for_status()
        assert self.pod.pre_stop() == 0
        self.pod.engine_process.signal()
        assert (self.pod.engine_process.exit_code(), self.pod.sidecar_process.exit_code()) == (0, 0)
        self.stop()
        self.namespace.api.delete(route, params={"gracePeriodSeconds": 0}).raise_for_status()

    def stop(self):
        self._stopping.set()
        self._thread.join()

    def _pass(self, probe):
        while not probe.run_if_due():
            if self._stopping.wait(0.1):
                return False
        return True

    def _run(self):
        try:
            self._run_pod()
        except Exception as error:
            self.failures.append(repr(error))

    def _run_pod(self):
        pod = self.pod
        self.namespace.set_status(pod.name, self._address, ready=False)
        pod.sidecar_process = pod.start(pod.sidecar, **self._variables)
        if not self._pass(Probe(pod, pod.sidecar, "startup")):
            return
        pod.engine_process = pod.start(pod.engine, **self._variables)
        started = Probe(pod, pod.engine, "startup")
        liveness = [Probe(pod, container, "liveness") for container in (pod.sidecar, pod.engine)]
        while not self._stopping.wait(0.1):
            engine_started = started.passing or started.run_if_due()
            ready = self._readiness.run_if_due() and engine_started
            if ready != self.ready:
                self.namespace.set_status(pod.name, self._address, ready=ready)
                self.ready = ready
            assert all(probe.run_if_due() for probe in liveness), "a container would be restarted"
