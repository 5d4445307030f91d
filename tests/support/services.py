"""Real etcd and NATS servers on loopback. Each returns the variables that point Dynamo at it."""

import os
import shutil
import sys

import pytest

from tests.support.ports import free_port
from tests.support.stack import http, status_of
from tests.support.waiting import wait_until


def program(name, package):
    # .ci/run puts the programs from conda-forge inside the environment.
    path = shutil.which(name, path=f"{sys.prefix}/tools/bin:{os.environ['PATH']}:/usr/sbin")
    if path is None:
        pytest.skip(f"{name} is not installed; it is in {package}")
    return path


def start_etcd(stack):
    client, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    addresses = [
        f"--listen-client-urls={client}",
        f"--advertise-client-urls={client}",
        f"--listen-peer-urls={peer}",
        f"--initial-advertise-peer-urls={peer}",
        f"--initial-cluster=default={peer}",
    ]
    stack.run("etcd", [program("etcd", "Debian's etcd-server"), "--data-dir=etcd", *addresses])
    wait_until(lambda: status_of(f"{client}/health") == 200, "etcd")
    return {"DYN_DISCOVERY_BACKEND": "etcd", "ETCD_ENDPOINTS": client}


def revoke_lease(stack, worker_id):
    """With etcd, a worker's id is that of its lease."""
    url = f"{stack.variables['ETCD_ENDPOINTS']}/v3/lease/revoke"
    http.post(url, json={"ID": str(worker_id)}).raise_for_status()


def start_nats(stack):
    port = free_port()
    command = [program("nats-server", "Debian's nats-server"), "-a", "127.0.0.1", "-p", str(port)]
    stack.run("nats", [*command, "-js", "-sd", "nats"]).wait_for_log("Server is ready")
    return {"NATS_SERVER": f"nats://127.0.0.1:{port}", "DYN_EVENT_PLANE": "nats"}
