"""A real Kubernetes API server with real controllers. Tests play the kubelet and the Service."""

import itertools
import json
import random
import subprocess
import threading
import traceback

import httpx
import yaml

from tests.support.host import ROOT
from tests.support.kubelet import RunningPod
from tests.support.pods import Machine
from tests.support.ports import free_port
from tests.support.services import program, start_etcd
from tests.support.stack import Client, flags
from tests.support.waiting import wait_until

PACKAGE = "conda-forge's kubernetes-server"
CONTROLLERS = "deployment,replicaset,statefulset,endpointslice,disruption"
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
    def __init__(self, stack, controllers=CONTROLLERS):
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
        self.kubectl("apply", "--filename", ROOT / "tests/deploy/custom-kinds.yaml")
        self.kubectl("wait", "--for=condition=Established", "crd", "--all")
        self.create("api/v1/nodes", {"metadata": {"name": "node"}})
        if controllers:
            self.run_controllers(stack, controllers=controllers)

    def run_controllers(self, stack, **options):
        arguments = flags(
            kubeconfig=self.kubeconfig, leader_elect="false", secure_port=0, **options
        )
        stack.run("controllers", [program("kube-controller-manager", PACKAGE), *arguments])

    def kubectl(self, *arguments, objects=None):
        command = [program("kubectl", "conda-forge's kubernetes-client"), *arguments]
        folder = self.kubeconfig.parent
        done = subprocess.run(
            command,
            input=objects and yaml.safe_dump_all(objects),
            env={"KUBECONFIG": str(self.kubeconfig), "HOME": str(folder)},
            capture_output=True,
            text=True,
        )
        assert (done.returncode, done.stderr) == (0, ""), done.stderr
        return done.stdout

    def create(self, route, item):
        reply = self.api.post(route, json=item)
        assert reply.is_success, reply.text
        return reply.json()

    def new_namespace(self, security="privileged"):
        name = f"test-{next(_numbers)}"
        labels = {f"pod-security.kubernetes.io/{mode}": security for mode in ("enforce", "warn")}
        self.create("api/v1/namespaces", {"metadata": {"name": name, "labels": labels}})
        return name


class Namespace:
    """Runs every pod that appears in it. `variables` go to each container."""

    def __init__(self, control_plane, stack, name=None, **variables):
        self.control_plane = control_plane
        self.api = control_plane.api
        self.name = name or control_plane.new_namespace()
        self.route = f"api/v1/namespaces/{self.name}"
        self.machine = Machine(stack)
        self.variables = {"KUBECONFIG": str(control_plane.kubeconfig), **variables}
        self.closing = threading.Event()
        self.service = FrontendService(self)
        # The components whose new engines do not start yet.
        self.loading = set()
        # By a pod's name, for those that do not run on the one called "node".
        self.nodes = {}
        self._pods = {}
        self._threads = []
        self._failures = []
        self.repeat(self._run_pods)
        self.repeat(self.service.read_endpoints)

    def apply(self, folder, *options):
        where = f"--namespace={self.name}"
        self.control_plane.kubectl("apply", where, "--kustomize", folder, *options)

    def get(self, plural, group=None):
        route = f"apis/{group}/namespaces/{self.name}" if group else self.route
        return self.api.get(f"{route}/{plural}").raise_for_status().json()["items"]

    def patch(self, route, patch):
        headers = {"content-type": "application/merge-patch+json"}
        self.api.patch(route, content=json.dumps(patch), headers=headers).raise_for_status()

    def pods(self, part=None):
        """Those that have not ended."""
        running = [pod for pod in list(self._pods.values()) if pod.thread.is_alive()]
        return [pod for pod in running if part in (None, pod.labels.get("trtllm-sidecar/part"))]

    def wait_until(self, condition, what):
        def reached():
            assert not self._failures, self._failures[0]
            return condition()

        return wait_until(reached, f"{what}; see {self.machine.stack.folder}", 150)

    def wait_for_rollout(self):
        def settled(workload):
            status = workload.get("status", {})
            counts = (
                status.get(key, 0) for key in ("replicas", "updatedReplicas", "readyReplicas")
            )
            seen = status.get("observedGeneration") == workload["metadata"]["generation"]
            return seen and set(counts) == {workload["spec"]["replicas"]}

        def done():
            workloads = self.get("deployments", "apps/v1") + self.get("statefulsets", "apps/v1")
            return workloads and all(map(settled, workloads))

        def ended():
            return not any("deletionTimestamp" in pod["metadata"] for pod in self.get("pods"))

        self.wait_until(lambda: done() and ended() and self.service.urls, "the rollout")

    def start_thread(self, work):
        def guarded():
            try:
                work()
            except Exception:  # noqa: BLE001
                self._failures.append(traceback.format_exc())

        self._threads.append(thread := threading.Thread(target=guarded, daemon=True))
        thread.start()
        return thread

    def repeat(self, step):
        def again_and_again():
            while not self.closing.wait(0.3):
                step()

        self.start_thread(again_and_again)

    def close(self):
        self.closing.set()
        for thread in self._threads:
            thread.join()
        assert not self._failures, self._failures[0]

    def _run_pods(self):
        for manifest in self.get("pods"):
            uid = manifest["metadata"]["uid"]
            if uid not in self._pods:
                self.machine.add_config_maps(
                    {**c, "kind": "ConfigMap"} for c in self.get("configmaps")
                )
                self._pods[uid] = RunningPod(self, manifest)
            if "deletionTimestamp" in manifest["metadata"]:
                self._pods[uid].deleted.set()


class FrontendService(Client):
    """Sends each request to one of the ready endpoints of trtllm-frontend, as kube-proxy does."""

    def __init__(self, namespace):
        self.model = namespace.machine.stack.model
        self.urls = []
        self._namespace = namespace
        self._random = random.Random(0)

    @property
    def url(self):
        return self._random.choice(self.urls)

    def read_endpoints(self):
        ready = {
            endpoint["targetRef"]["name"]
            for part in self._namespace.get("endpointslices", "discovery.k8s.io/v1")
            if part["metadata"]["labels"]["kubernetes.io/service-name"] == "trtllm-frontend"
            for endpoint in part["endpoints"] or ()
            if endpoint["conditions"]["ready"]
        }
        self.urls = [pod.url(8000) for pod in self._namespace.pods() if pod.name in ready]
