"""A real Prometheus."""

import re

import yaml

from tests.support.manifests import of_kind, selects
from tests.support.ports import free_port
from tests.support.services import program
from tests.support.stack import http, status_of
from tests.support.waiting import wait_until

_RELABEL_KEYS = {"sourceLabels": "source_labels", "targetLabel": "target_label"}


def _targets(monitor, pods):
    (endpoint,) = monitor["spec"]["podMetricsEndpoints"]
    for pod in pods:
        if selects(monitor["spec"]["selector"], pod.labels):
            ports = (pod.sidecar or pod.main)["ports"]
            (port,) = (p["containerPort"] for p in ports if p["name"] == endpoint["port"])
            labels = {
                "__meta_kubernetes_pod_label_" + re.sub(r"\W", "_", key): value
                for key, value in pod.labels.items()
            }
            labels |= {"pod": pod.name, "namespace": pod.manifest["metadata"]["namespace"]}
            yield {"targets": [pod.url(port).removeprefix("http://")], "labels": labels}


def _job(monitor, pods):
    (endpoint,) = monitor["spec"]["podMetricsEndpoints"]
    return {
        "job_name": monitor["metadata"]["name"],
        "metrics_path": endpoint["path"],
        "static_configs": list(_targets(monitor, pods)),
        "relabel_configs": [
            {_RELABEL_KEYS.get(key, key): value for key, value in rule.items()}
            for rule in endpoint["relabelings"]
        ],
    }


def config_for(objects, pods):
    """From our PodMonitors, as the Prometheus operator would make it."""
    jobs = [_job(monitor, pods) for monitor in of_kind(objects, "PodMonitor")]
    return {"global": {"scrape_interval": "1s"}, "scrape_configs": jobs}


class Prometheus:
    def __init__(self, stack, config, port=None):
        (stack.folder / "prometheus.yml").write_text(yaml.safe_dump(config))
        address = f"127.0.0.1:{port or free_port()}"
        self.url = f"http://{address}"
        options = ["--config.file=prometheus.yml", "--storage.tsdb.path=tsdb"]
        command = [program("prometheus", "Debian's prometheus"), *options]
        stack.run("prometheus", [*command, f"--web.listen-address={address}"])
        wait_until(lambda: status_of(f"{self.url}/-/ready") == 200, "Prometheus")

    def query(self, expression):
        """Each series' labels and value."""
        reply = http.get(f"{self.url}/api/v1/query", params={"query": expression})
        assert reply.is_success, reply.text
        return [(row["metric"], float(row["value"][1])) for row in reply.json()["data"]["result"]]
