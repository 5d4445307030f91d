"""A pod's own commands, variables, volumes, probes and hooks, as processes on loopback."""

import os
import re
import subprocess
import sys
from pathlib import Path

import yaml

from tests.support.host import ROOT, STAND_IN
from tests.support.manifests import container_of, of_kind
from tests.support.ports import free_port
from tests.support.stack import status_of
from tests.support.waiting import wait_until

# NVIDIA's frontend and planner, which `make test` puts beside the environment.
AI_DYNAMO = Path(sys.prefix, "ai-dynamo")
# Digits before a hyphen are no port: a pod's uid can have a group such as -8000-.
_ADDRESS = re.compile(r"(?:([\w.-]+):)?\b(30001|909[01]|8000|2379|2380)\b(?!-)")
# What the images have and this machine lacks. Those that only record a call do so in $HOME.
_PROGRAMS = {
    "trtllm-serve": f'exec {sys.executable} {STAND_IN} "$@"',
    "python3": f"""[[ $2 == dynamo.planner ]] && set -- -m tests.support.run_planner "${{@:3}}"
        PYTHONPATH=$PYTHONPATH:{AI_DYNAMO}:{ROOT} exec {sys.executable} "$@" """,
    "mpirun": r"""printf '%s\n' "$@" > ~/mpirun
        until [[ $1 == trtllm-llmapi-launch ]]; do shift; done
        exec "${@:2}" """,
    "ssh": 'echo "${@: -2:1}" >> ~/ssh',
    "sshd": "exec sleep 600",
}


class Machine:
    """What the pods of a namespace share: ConfigMaps, claimed volumes and ports."""

    def __init__(self, stack, objects=()):
        self.stack = stack
        self.config_maps = {}
        self.add_config_maps(objects)
        self._ports = {}
        (programs := stack.folder / "bin").mkdir()
        for name, text in _PROGRAMS.items():
            (programs / name).write_text(f"#!/bin/bash\n{text}\n")
            (programs / name).chmod(0o755)
        folders = programs, Path(sys.executable).parent, os.environ["PATH"]
        self.path = os.pathsep.join(map(str, folders))

    def add_config_maps(self, objects):
        for item in of_kind(objects, "ConfigMap"):
            self.config_maps[item["metadata"]["name"]] = item["data"]

    def port(self, host, number):
        return self._ports.setdefault((host, str(number)), free_port())


class Pod:
    def __init__(self, machine, manifest, name=None, **variables):
        self.machine = machine
        self.manifest = {**manifest, "metadata": {"name": name, **manifest["metadata"]}}
        self.name = self.manifest["metadata"]["name"]
        self.labels = self.manifest["metadata"]["labels"]
        # The first release's etcd is reached through its Service.
        self.host = manifest["spec"].get("hostname") or re.sub("(?<=etcd)-.*", "", self.name)
        self.home = machine.stack.folder / self.name
        self.home.mkdir(exist_ok=True)
        self.sidecar = container_of(manifest, "runtime")
        (self.main,) = manifest["spec"]["containers"]
        self.processes = {}
        self.volumes = {
            v["name"]: self._make_volume(v) for v in manifest["spec"].get("volumes", ())
        }
        self._variables = variables

    def url(self, port):
        return f"http://127.0.0.1:{self.machine.port(self.host, port)}"

    def start(self, container):
        variables = self._environment(container)
        command = self._command(container, container["command"] + container.get("args", []))
        process = self.machine.stack.run(f"{self.name}-{container['name']}", command, **variables)
        self.processes[container["name"]] = process
        return process

    def passes(self, container, kind):
        probe = container[f"{kind}Probe"]
        if kind == "startup":
            self.assert_running()
        if "exec" in probe:
            return self._execute(container, probe) == 0
        return status_of(self.url(probe["httpGet"]["port"]) + probe["httpGet"]["path"]) == 200

    def assert_running(self):
        for process in self.processes.values():
            assert process.popen.poll() is None, f"{process.log_path}: {process.log[-2000:]}"

    def execute(self, container, command):
        """As `kubectl exec` does."""
        variables = self.machine.stack.variables | self._environment(container)
        return subprocess.run(command, env=variables, capture_output=True)

    def pre_stop(self):
        hook = self.main.get("lifecycle", {}).get("preStop")
        return self._execute(self.main, hook) if hook else 0

    def run(self):
        """A worker's containers, in the kubelet's order."""
        self.processes.clear()
        self.start(self.sidecar)
        wait_until(lambda: self.passes(self.sidecar, "startup"), "the sidecar's startup probe")
        assert self.passes(self.sidecar, "liveness")
        assert not self.passes(self.sidecar, "readiness")
        assert not self.passes(self.main, "startup")
        self.start(self.main)
        wait_until(lambda: self.passes(self.main, "startup"), "the engine's startup probe", 150)
        wait_until(lambda: self.passes(self.main, "readiness"), "the readiness probe")
        assert self.passes(self.main, "liveness")
        return self

    def _execute(self, container, action):
        return self.execute(
            container, self._command(container, action["exec"]["command"])
        ).returncode

    def _make_volume(self, volume):
        claim = volume.get("persistentVolumeClaim", {}).get("claimName")
        folder = self.machine.stack.folder / claim if claim else self.home / volume["name"]
        folder.mkdir(exist_ok=True)
        files = {"private.key": "key", "private.key.pub": "key"} if "secret" in volume else {}
        if "configMap" in volume:
            files = self.machine.config_maps[volume["configMap"]["name"]]
        for name, text in files.items():
            (folder / name).write_text(_with_free_ports(text) if name == "engine.yaml" else text)
        return folder

    def _moved(self, container, text):
        def address(match):
            own = match[1] in (None, "127.0.0.1", "0.0.0.0")
            port = self.machine.port(self.host if own else match[1].partition(".")[0], match[2])
            return f"127.0.0.1:{port}" if match[1] else str(port)

        mounts = container.get("volumeMounts", ())
        folders = {mount["mountPath"]: str(self.volumes[mount["name"]]) for mount in mounts}
        # A path below /tmp is the test's own.
        path = r"(?<![\w/.-])(/tmp$|/(?!tmp/)\w[\w-]*)"
        return re.sub(path, lambda m: folders.get(m[0], m[0]), _ADDRESS.sub(address, text))

    def _declared(self, container):
        variables = {}
        for source in container.get("envFrom", ()):
            variables |= self.machine.config_maps[source["configMapRef"]["name"]]
        for entry in container.get("env", ()):
            if "value" in entry:
                known = lambda match: variables.get(match[1], match[0])  # noqa: E731
                variables[entry["name"]] = re.sub(r"\$\((\w+)\)", known, entry["value"])
            elif "resourceFieldRef" in entry["valueFrom"]:
                gibibytes = container["resources"]["limits"]["memory"].removesuffix("Gi")
                variables[entry["name"]] = str(int(gibibytes) << 10)
            elif field := entry["valueFrom"].get("fieldRef"):
                value = self.manifest
                for key in re.findall(r"(?<=').+(?=')|\w+", field["fieldPath"]):
                    value = value[key]
                variables[entry["name"]] = value
        return variables

    def _command(self, container, words):
        declared = self._declared(container)
        expanded = (re.sub(r"\$\((\w+)\)", lambda m: declared[m[1]], word) for word in words)
        return [self._moved(container, word) for word in expanded]

    def _environment(self, container):
        port = self.machine.port
        return {
            "PATH": self.machine.path,
            "HOME": str(self.home),
            "TMPDIR": str(self.home),
            "DYN_HTTP_HOST": "127.0.0.1",
            "DYN_HTTP_PORT": str(port(self.host, 8000)),
            "DYN_SIDECAR_ENGINE_METRICS_URL": f"{self.url(8001)}/prometheus/metrics",
            "STAND_IN_METRICS_PORT": str(port(self.host, 8001)),
            "STAND_IN_ADMIN_PORT": str(port(self.host, "admin")),
            # A prefill would stay 30 s after its last handoff.
            "DYN_PREFILL_DRAIN_TIMEOUT_S": "2",
            **{name: self._moved(container, v) for name, v in self._declared(container).items()},
            **self._variables,
        }


def _with_free_ports(engine_file):
    values = yaml.safe_load(engine_file) or {}
    events = values.setdefault("kv_cache_config", {}).setdefault("kv_events_config", {})
    for key in ("endpoint", "replay_endpoint"):
        events[key] = f"tcp://127.0.0.1:{free_port(4)}"
    return yaml.safe_dump(values)
