"""A kubelet's part for one pod of a real API server."""

import itertools
import math
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from datetime import datetime, timezone

from tests.support.pods import Pod
from tests.support.stack import http
from tests.support.waiting import wait_until

_numbers = itertools.count()


class Probe:
    def __init__(self, pod, container, kind):
        self._pod = pod
        self._container = container
        self._kind = kind
        self._spec = container.get(f"{kind}Probe")
        self._due = 0 if self._spec else math.inf
        self._contrary_results = 0
        self.passing = kind == "liveness" or not self._spec

    def run_if_due(self):
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + self._spec.get("periodSeconds", 10)
            contrary = self._pod.passes(self._container, self._kind) != self.passing
            self._contrary_results = self._contrary_results + 1 if contrary else 0
            key, default = ("failureThreshold", 3) if self.passing else ("successThreshold", 1)
            if self._contrary_results >= self._spec.get(key, default):
                self.passing = not self.passing
                self._contrary_results = 0
        return self.passing


class RunningPod(Pod):
    """Runs on a thread: its containers in order, its probes at their own periods, and its end.
    What a kubelet would mend by a restart is a failure here."""

    def __init__(self, namespace, manifest):
        super().__init__(namespace.machine, manifest, **namespace.variables)
        self.namespace = namespace
        self.ready = False
        self.deleted = threading.Event()
        self._route = f"{namespace.route}/pods/{self.name}"
        # Only a record, from the range for documentation. Dynamo dials the address in its own.
        self._address = f"192.0.2.{next(_numbers) % 250 + 1}"
        containers = filter(None, (self.main, self.sidecar))
        self._readiness = [Probe(self, container, "readiness") for container in containers]
        self._reported = None
        self._probing = threading.Lock()
        self.thread = namespace.start_thread(self._live)

    @property
    def status(self):
        return http.get(f"{self.url(9091)}/status").json()

    @property
    def calls(self):
        return http.get(f"{self.url('admin')}/state").json()["calls"]

    def may_load(self):
        """A test keeps an engine from starting, as a long load of its model does."""
        return self.labels.get("nvidia.com/dynamo-component") not in self.namespace.loading

    def wait_ready(self, ready=True):
        self.namespace.wait_until(lambda: self.ready == ready, f"the pod {self.name}")
        return self

    def mark_unready(self):
        """As if the readiness probe had already failed often enough."""
        for probe in self._readiness:
            probe.passing = False
        self.wait_ready(False)

    @contextmanager
    def cut_off(self):
        """As when its node is lost: its processes and its kubelet say nothing."""
        with self._probing:
            for process in self.processes.values():
                process.freeze()
            try:
                yield
            finally:
                for process in self.processes.values():
                    process.signal(signal.SIGCONT)
                self._reported = None

    def delete(self):
        self.namespace.api.delete(self._route).raise_for_status()
        wait_until(lambda: not self.thread.is_alive(), f"the end of {self.name}")

    def _goes_on(self):
        return not (self.namespace.closing.wait(0.1) or self.deleted.is_set())

    def _probe_readiness(self):
        results = [probe.run_if_due() for probe in self._readiness]
        if (result := (all(results), results[0])) != self._reported:
            self._reported = result
            self._report(*result)

    def _report(self, ready, main_is_ready):
        main = {"name": self.main["name"], "image": "-", "imageID": "", "restartCount": 0}
        now = datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")
        status = {
            "phase": "Running",
            "podIP": self._address,
            "podIPs": [{"ip": self._address}],
            "conditions": [
                {"type": kind, "status": str(ready), "lastTransitionTime": now}
                for kind in ("Ready", "ContainersReady")
            ],
            "containerStatuses": [main | {"ready": main_is_ready}],
        }
        self.namespace.patch(f"{self._route}/status", {"status": status})
        self.ready = ready

    def _live(self):
        node = self.namespace.nodes.get(self.name, "node")
        binding = {"metadata": {"name": self.name}, "target": {"name": node}}
        self.namespace.api.post(f"{self._route}/binding", json=binding).raise_for_status()
        self._report(False, False)
        for container in [*self.manifest["spec"].get("initContainers", ()), self.main]:
            if container is self.main:
                wait_until(lambda: self.may_load() or not self._goes_on(), "leave to load", 400)
            if self.deleted.is_set():
                break
            process = self.start(container)
            started = Probe(self, container, "startup")
            while not started.run_if_due() and self._goes_on():
                self.assert_running()
            if container is not self.main and container is not self.sidecar:
                assert process.exit_code(150) == 0, process.log
                del self.processes[container["name"]]
        liveness = [Probe(self, c, "liveness") for c in (self.sidecar, self.main) if c]
        while self._goes_on():
            with self._probing:
                self._probe_readiness()
                self.assert_running()
                assert all(probe.run_if_due() for probe in liveness), "a liveness probe has failed"
        if self.deleted.is_set():
            self._terminate()

    def _terminate(self):
        # A container that has not started has no hook run.
        if self.main["name"] in self.processes:
            with ThreadPoolExecutor(1) as hooks:
                hook = hooks.submit(self.pre_stop)
                while wait([hook], 0.1).not_done:
                    self._probe_readiness()
            assert hook.result() == 0
        for process in reversed(self.processes.values()):
            process.signal()
            assert process.exit_code(150) in (0, -15), process.log[-2000:]
        self.namespace.api.delete(self._route, params={"gracePeriodSeconds": 0})
