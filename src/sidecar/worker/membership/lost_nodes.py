"""Takes the workers of a lost Kubernetes node out of discovery.

The manifests' frontends go by a worker's container, which only its own kubelet can mark as not
ready. So the other workers delete its entry. Should it be alive after all, it registers again.
"""

import asyncio
import logging
import os
import random
import ssl
from contextlib import closing
from datetime import datetime, timedelta, timezone
from http import HTTPStatus
from http.client import HTTPException, HTTPSConnection
from pathlib import Path

import msgspec

from sidecar.common import REPLY_SECS, printable
from sidecar.dynamo_io.runtime import Endpoint

logger = logging.getLogger(__name__)

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
# Kubernetes itself takes some 50 s to give a node up.
LOOK_SECS = 5
# Workers that look each time, on average. More would only load the API server.
_LOOKERS = 2
# A worker that registers again is alive, and only its kubelet is not. It may stay this long.
_NEW_ENTRY_STAYS = timedelta(minutes=1)
# Version 0 comes from the API server's cache.
_PODS = "pods?labelSelector=trtllm-sidecar/part%3Dworker&resourceVersion=0"


class _Condition(msgspec.Struct):
    type: str
    status: str
    reason: str = ""


class _Status(msgspec.Struct):
    conditions: list[_Condition] = []


class _Metadata(msgspec.Struct, rename="camel"):
    name: str
    creation_timestamp: datetime
    # When the pod's grace period ends.
    deletion_timestamp: datetime | None = None


class Pod(msgspec.Struct):
    metadata: _Metadata
    status: _Status

    @property
    def is_lost(self) -> bool:
        """Kubernetes marks such a pod as not ready, and leaves its containers as they were.
        A pod that was still starting shows only in that nobody ends it."""
        if (end := self.metadata.deletion_timestamp) and end < datetime.now(timezone.utc):
            return True
        met = {
            condition.type
            for condition in self.status.conditions
            if condition.status == "True" or condition.reason == "ReadinessGatesNotReady"
        }
        return "ContainersReady" in met and "Ready" not in met


class _Entry(msgspec.Struct):
    metadata: _Metadata


class _Pods(msgspec.Struct):
    items: list[Pod]


def _call(method: str, path: str) -> bytes | None:
    """None is for an object that does not exist. The token changes, so it is read each time."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(SERVICE_ACCOUNT / "ca.crt")
    headers = {"authorization": f"Bearer {(SERVICE_ACCOUNT / 'token').read_text().strip()}"}
    host = os.environ["KUBERNETES_SERVICE_HOST"]
    port = int(os.environ["KUBERNETES_SERVICE_PORT"])
    with closing(HTTPSConnection(host, port, timeout=REPLY_SECS, context=context)) as connection:
        connection.request(method, path, headers=headers)
        reply = connection.getresponse()
        if reply.status == HTTPStatus.NOT_FOUND:
            return None
        if reply.status >= HTTPStatus.MULTIPLE_CHOICES:
            raise HTTPException(f"{method} {path} has the status {reply.status}")
        return reply.read()


def _remove_lost_workers() -> None:
    namespace = f"namespaces/{(SERVICE_ACCOUNT / 'namespace').read_text().strip()}"
    pods = msgspec.json.decode(_call("GET", f"/api/v1/{namespace}/{_PODS}") or b"", type=_Pods)
    lost = [pod.metadata.name for pod in pods.items if pod.is_lost]
    # If we count as lost ourselves, the control plane's word cannot be trusted.
    for name in () if os.environ.get("POD_NAME") in lost else lost:
        path = f"/apis/nvidia.com/v1alpha1/{namespace}/dynamoworkermetadatas/{name}"
        if not (entry := _call("GET", path)):
            continue
        created = msgspec.json.decode(entry, type=_Entry).metadata.creation_timestamp
        if datetime.now(timezone.utc) > created + _NEW_ENTRY_STAYS and _call("DELETE", path):
            logger.warning("the pod %s has lost its node, so it is taken out of discovery", name)


class LostNodes:
    def __init__(self, sidecars: Endpoint) -> None:
        self.warnings: list[str] = []
        self._sidecars = sidecars

    async def look(self) -> None:
        """Call this every LOOK_SECS. Outside a pod there is no service account to do it with."""
        if "KUBERNETES_SERVICE_HOST" not in os.environ:
            return
        if not self.warnings and random.random() * len(self._sidecars.instances) > _LOOKERS:
            return
        try:
            await asyncio.to_thread(_remove_lost_workers)
        except (OSError, HTTPException, msgspec.DecodeError) as error:
            self.warnings = [
                f"the workers of a lost node would stay in routing ({printable(str(error))}); "
                "check that this pod may list pods, and get and delete dynamoworkermetadatas"
            ]
        else:
            self.warnings = []
