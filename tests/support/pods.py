"""A worker pod's own commands, variables, probes and hook, with its addresses on loopback."""

import itertools
import json
import re
import subprocess
import sys
from pathlib import Path

from tests.support.host import STAND_IN
from tests.support.manifests import config_map, pods_of
from tests.support.ports import free_port
from tests.support.stack import status_of
from tests.support.waiting import wait_until

_numbers = itertools.count()
PROGRAMS = {
    "trtllm-sidecar": [Path(sys.executable).with_name("trtllm-sidecar")],
    "trtllm-serve": [sys.executable, STAND_IN],
}


class Pod:
    """Does a kubelet's part for one template."""

    def __init__(self, stack, variant, name, etcd=None):
        self.stack, self.variant, self.etcd = stack, variant, etcd
        self.template = pods_of(variant)[name]
        self.name = f"{name}-{next(_numbers)}"
        self.home = stack.folder / self.name
        self.home.mkdir()
        self.ports = {port: str(free_port()) for port in ("30001", "9090", "9091", "5557", "5657")}
        spec = json.loads(self.moved(json.dumps(self.template["spec"])))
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
        variables |= further
        arguments = [
            re.sub(r"\$\((\w+)\)", lambda m: variables[m[1]], a) for a in container["args"]
        ]
        (program,) = container["command"]
        return self.stack.run(program, [*PROGRAMS[program], *arguments], **variables)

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
        wait_until(lambda: self.passes(self.sidecar, "readiness"), "the readiness probe")
        assert self.passes(self.engine, "liveness")
        return self

    def pre_stop(self):
        return subprocess.run(self.engine["lifecycle"]["preStop"]["exec"]["command"]).returncode
