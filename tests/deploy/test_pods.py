"""Each worker pod's own commands, variables, probes and hook, with its addresses on loopback."""

import json
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.host import STAND_IN
from tests.support.manifests import config_map, pods_of, workers_of
from tests.support.ports import free_port
from tests.support.services import start_etcd
from tests.support.stack import Stack, http, status_of
from tests.support.waiting import wait_until

PROGRAMS = {
    "trtllm-sidecar": [Path(sys.executable).with_name("trtllm-sidecar")],
    "trtllm-serve": [sys.executable, STAND_IN],
}


class Pod:
    """Does a kubelet's part for one template."""

    def __init__(self, stack, variant, name, etcd=None):
        self.stack, self.variant, self.etcd = stack, variant, etcd
        self.home = stack.folder / name
        self.home.mkdir()
        self.ports = {port: str(free_port()) for port in ("30001", "9090", "9091", "5557", "5657")}
        spec = json.loads(self.moved(json.dumps(pods_of(variant)[name]["spec"])))
        (self.sidecar,), (self.engine,) = spec["initContainers"], spec["containers"]
        (files,) = (volume["configMap"] for volume in spec["volumes"] if "configMap" in volume)
        for file, text in config_map(variant, files["name"]).items():
            (self.home / file).write_text(self.moved(text))

    def moved(self, text):
        text = re.sub(r'"/tmp"', f'"{self.home}"', text).replace("/config/", f"{self.home}/")
        text = re.sub(r'"port": (\d+)', r'"port": "\1"', text)
        return re.sub(r"\b(30001|909[01]|5[56]57)\b", lambda port: self.ports[port[0]], text)

    def start(self, container, **further):
        variables = {}
        for source in container["envFrom"]:
            variables |= config_map(self.variant, source["configMapRef"]["name"])
        variables |= {
            entry["name"]: entry["value"] for entry in container["env"] if "value" in entry
        }
        variables["MODEL"] = self.stack.model
        if "ETCD_ENDPOINTS" in variables:
            variables["ETCD_ENDPOINTS"] = self.etcd
        arguments = [
            re.sub(r"\$\((\w+)\)", lambda m: variables[m[1]], a) for a in container["args"]
        ]
        (program,) = container["command"]
        return self.stack.run(program, [*PROGRAMS[program], *arguments], **variables, **further)

    def passes(self, container, probe):
        target = container[f"{probe}Probe"]["httpGet"]
        return status_of(f"http://127.0.0.1:{target['port']}{target['path']}") == 200

    def run(self, **sidecar_variables):
        self.sidecar_process = self.start(self.sidecar, **sidecar_variables)
        wait_until(lambda: self.passes(self.sidecar, "startup"), "the sidecar's startup probe")
        assert self.passes(self.sidecar, "liveness")
        assert not self.passes(self.sidecar, "readiness")
        assert not self.passes(self.engine, "startup")
        self.engine_process = self.start(self.engine)
        wait_until(lambda: self.passes(self.engine, "startup"), "the engine's startup probe")
        assert self.passes(self.sidecar, "readiness")
        assert self.passes(self.engine, "liveness")
        return self

    def pre_stop(self):
        return subprocess.run(self.engine["lifecycle"]["preStop"]["exec"]["command"]).returncode


@pytest.fixture
def stack(tmp_path):
    with Stack(tmp_path) as stack:
        yield stack


# disagg-rdma differs from disagg only in resources and capabilities.
@pytest.mark.parametrize("variant", ["agg", "agg-kv", "disagg", "disagg-kv", "plain"])
def test_the_pods_serve_and_their_hook_drains_an_open_stream(stack, variant):
    discovery = start_etcd(stack) if variant == "plain" else {}
    theirs = {
        e["name"]: e.get("value")
        for e in pods_of(variant)["frontend"]["spec"]["containers"][0]["env"]
    }
    assert (theirs.get("DYN_ROUTER_MODE") == "kv") == ("kv" in variant)
    frontend = stack.frontend(discovery, router_mode=theirs.get("DYN_ROUTER_MODE", "round-robin"))
    etcd = discovery.get("ETCD_ENDPOINTS")
    # A prefill would stay 30 s after its last handoff.
    brief = {"DYN_PREFILL_DRAIN_TIMEOUT_S": "1"}
    pods = [Pod(stack, variant, name, etcd).run(**brief) for name in workers_of(variant)]
    frontend.wait_ready()
    for pod in pods:
        assert ("relaying KV events" in pod.sidecar_process.log) == ("kv" in variant)
        assert "sidecar_state" in http.get(f"http://127.0.0.1:{pod.ports['9090']}/metrics").text

    usage = {"stream": True, "stream_options": {"include_usage": True}}
    stream = frontend.complete([10], max_tokens=600, **usage)
    next(stream)
    with ThreadPoolExecutor() as threads:
        hooks = [threads.submit(pod.pre_stop) for pod in pods]
        assert list(stream)[-1].usage.completion_tokens == 600
        assert [hook.result() for hook in hooks] == [0] * len(pods)
    assert [pod.sidecar_process.exit_code() for pod in pods] == [0] * len(pods)


def test_a_stuck_engine_fails_its_own_probe_and_a_new_one_recovers(stack):
    limits = {f"DYN_SIDECAR_ENGINE_{kind}_TIMEOUT_SECS": "1" for kind in ("FREEZE", "STUCK")}
    pod = Pod(stack, "agg", "worker").run(**limits)
    pod.engine_process.signal(signal.SIGSTOP)
    wait_until(lambda: not pod.passes(pod.engine, "liveness"), "the engine's liveness to fail")
    assert pod.passes(pod.sidecar, "liveness")
    assert not pod.passes(pod.sidecar, "readiness")
    # A kubelet runs the hook before it restarts a container, and restarts the sidecar too.
    assert (pod.pre_stop(), pod.sidecar_process.exit_code()) == (0, 0)
    pod.engine_process.kill()
    pod.run(**limits)
