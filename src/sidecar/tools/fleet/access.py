"""How a command reaches a fleet's sidecars through discovery."""

import asyncio
import multiprocessing
import os
import signal
import tempfile
from collections.abc import Awaitable, Callable
from typing import TypeVar

import uvloop

from sidecar.common import SidecarError, printable
from sidecar.dynamo_io.errors import DynamoError
from sidecar.dynamo_io.runtime import Endpoint, Runtime
from sidecar.dynamo_io.servers import addresses_in, unreachable_server
from sidecar.worker.config.settings import Place
from sidecar.worker.membership.report import STATUS_ENDPOINT

T = TypeVar("T")

# On Kubernetes, a new watch returns before it has its first listing.
_LISTING_SECS = 1
# In a worker's pod, these are the sidecar's ports and its identity.
_NOT_OURS = ("DYN_SYSTEM_PORT", "DYN_TCP_RPC_PORT", "DYN_TCP_RESPONSE_STREAM_PORT")
_OUR_POD = {"POD_NAME": "trtllm-sidecar-status", "POD_UID": "trtllm-sidecar-status"}


class NoDiscovery(SidecarError):
    pass


def in_child(timeout_secs: float, work: Callable[..., T], *arguments: object) -> T:
    """Dynamo waits for a frozen server with the interpreter locked, so only a kill ends that."""
    limit = timeout_secs + 2 * _LISTING_SECS
    with multiprocessing.get_context("spawn").Pool(1, _prepare_process, (limit,)) as pool:
        try:
            return pool.apply_async(work, arguments).get(limit)
        except multiprocessing.TimeoutError:
            raise NoDiscovery(
                f"no answer in {timeout_secs:g} s", "check that server, or raise --timeout-secs"
            ) from None


def _prepare_process(limit_secs: float) -> None:
    # In case our parent is killed meanwhile.
    signal.alarm(int(limit_secs) + 2)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # Dynamo logs some lines whatever DYN_LOG says.
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    for name in _NOT_OURS:
        os.environ.pop(name, None)
    os.environ.update(_OUR_POD)


def with_sidecars(place: Place, work: Callable[[Endpoint], Awaitable[T]]) -> T | None:
    """Call this `in_child`. It gives None if discovery's folder is missing, and makes none."""

    async def connect_and_work() -> T | None:
        if problem := await unreachable_server(place.planes):
            raise NoDiscovery(problem.cause, problem.remedy)
        if place.discovery_backend == "file" and not os.path.isdir(_folder()):
            return None
        sidecars = Endpoint(Runtime(place.planes), STATUS_ENDPOINT)
        await sidecars.watch()
        await asyncio.sleep(_LISTING_SECS)
        return await work(sidecars)

    # Dynamo would wait for a NATS server that is named, even when no plane uses it.
    if not place.planes.use_nats:
        os.environ.pop("NATS_SERVER", None)
    try:
        # The loop stays open, since Dynamo's threads use it to the end.
        return uvloop.new_event_loop().run_until_complete(connect_and_work())
    except DynamoError as error:
        raise NoDiscovery(error, "use the workers' flags and variables") from None


def _folder() -> str:
    return os.environ.get("DYN_FILE_KV") or os.path.join(tempfile.gettempdir(), "dynamo_store_kv")


def where(place: Place) -> str:
    backend = {
        "etcd": f"etcd at {addresses_in('ETCD_ENDPOINTS')}",
        "file": f"the folder {_folder()}",
        "kubernetes": f"the Kubernetes namespace {os.environ.get('POD_NAMESPACE', 'default')}",
        "mem": "this process's own memory",
    }[place.discovery_backend]
    namespace = chosen_namespace(place)
    return printable(f"{backend}, Dynamo namespace {namespace}" if namespace else backend)


def chosen_namespace(place: Place) -> str | None:
    return place.namespace if place.is_given("namespace") else None
