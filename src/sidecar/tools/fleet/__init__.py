"""How `status`, `cordon` and `unblock` reach running workers: through discovery, or beside us."""

import asyncio
import multiprocessing
import os
import re
import signal
import socket
import tempfile
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import uvloop

from sidecar.common import REPLY_SECS, SidecarError, printable, worker_name
from sidecar.dynamo_io.cards import KUBERNETES_LISTING_SECS
from sidecar.dynamo_io.errors import DynamoError
from sidecar.dynamo_io.runtime import Endpoint, Runtime
from sidecar.dynamo_io.servers import addresses_in, unreachable_server
from sidecar.worker.config.settings import Place
from sidecar.worker.membership.report import (
    STATUS_ENDPOINT,
    Extras,
    Message,
    Report,
    ask_sidecar,
    local_prefix,
    read_reply,
)

T = TypeVar("T")

# In a worker's pod, these are the sidecar's ports and its identity.
_NOT_OURS = ("DYN_SYSTEM_PORT", "DYN_TCP_RPC_PORT", "DYN_TCP_RESPONSE_STREAM_PORT")
_OUR_POD = {"POD_NAME": "trtllm-sidecar-status", "POD_UID": "trtllm-sidecar-status"}


class NoDiscovery(SidecarError):
    pass


def in_child(timeout_secs: float, work: Callable[..., T], *arguments: object) -> T:
    """Dynamo waits for a frozen server with the interpreter locked, so only a kill ends that."""
    limit = timeout_secs + 2 * KUBERNETES_LISTING_SECS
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
        await asyncio.sleep(KUBERNETES_LISTING_SECS)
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


class NotDone(SidecarError):
    pass


def send(
    message: Message, worker_ids: set[int] | None, place: Place, timeout_secs: float
) -> tuple[str, Report]:
    """`worker_ids` are the numbers that the operator's text may stand for."""
    beside_us = _local_workers()
    if worker_ids is None:
        worker_ids = _only_one(beside_us)
    reply: tuple[int, Report, Extras] | None
    if local := worker_ids & beside_us:
        reply = _send_locally(message, min(local), timeout_secs)
    else:
        work = partial(_send_through_discovery, message, worker_ids, timeout_secs)
        reply = in_child(timeout_secs, with_sidecars, place, work)
    if reply is None:
        raise NotDone(_not_found(place))
    worker_id, report, extras = reply
    name = worker_name(worker_id)
    if extras.refusal:
        raise NotDone(f"worker {name}: {printable(extras.refusal)}")
    return name, report


def local_reports() -> Iterator[tuple[int, Report]]:
    """Of the sidecars beside this command."""
    for worker_id in _local_workers():
        with suppress(NotDone):
            _, report, extras = _send_locally(Message(), worker_id, REPLY_SECS / 2)
            yield from () if extras.refusal else [(worker_id, report)]


def _local_workers() -> set[int]:
    sockets = Path("/proc/net/unix").read_text(errors="replace")
    names = re.findall(rf" @{re.escape(local_prefix())}([0-9a-f]+)$", sockets, re.MULTILINE)
    return {int(name, 16) for name in names}


def _only_one(workers: set[int]) -> set[int]:
    if not workers:
        raise NotDone(
            "no sidecar that can be cordoned runs beside this command",
            "name a worker that `trtllm-sidecar status` shows, or run it in the sidecar's "
            "container",
        )
    if len(workers) > 1:
        names = ", ".join(sorted(map(worker_name, workers)))
        raise NotDone("several sidecars run beside this command", f"name one of {names}")
    return workers


def _not_found(place: Place) -> str:
    remedy = "Take the id from `trtllm-sidecar status`. The Rust sidecar cannot be cordoned"
    if place.discovery_backend == "kubernetes":
        remedy += ", and for a pod that is not ready, run this in that pod with `kubectl exec`"
    return f"no sidecar of ours has that id in {where(place)}. {remedy}"


def _send_locally(
    message: Message, worker_id: int, timeout_secs: float
) -> tuple[int, Report, Extras]:
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(timeout_secs)
            connection.connect(f"\0{local_prefix()}{worker_name(worker_id)}")
            connection.sendall(msgspec.json.encode(message) + b"\n")
            with connection.makefile("rb") as replies:
                return worker_id, *read_reply(msgspec.json.decode(replies.readline()))
    except (OSError, msgspec.DecodeError) as error:
        raise _no_reply(worker_id, error) from None


async def _send_through_discovery(
    message: Message, worker_ids: set[int], timeout_secs: float, sidecars: Endpoint
) -> tuple[int, Report, Extras] | None:
    for worker_id in worker_ids.intersection(sidecars.instances):
        try:
            # A little less than the child has, so that this error is the one that is shown.
            patience = max(timeout_secs - 1, timeout_secs / 2)
            return worker_id, *await ask_sidecar(sidecars, worker_id, message, patience)
        except DynamoError as error:
            raise _no_reply(worker_id, error) from None
    return None


def _no_reply(worker_id: int, error: Exception) -> NotDone:
    return NotDone(
        f"worker {worker_name(worker_id)} gives no reply ({printable(error)}), but may yet obey",
        "see `trtllm-sidecar status`",
    )


def unblock(block_id: str, place: Place, timeout_secs: float) -> None:
    if not in_child(timeout_secs, with_sidecars, place, partial(_unblock, block_id)):
        cause = f"no sidecar in {where(place)} has the block {block_id}"
        raise NotDone(cause, "it may have ended; `trtllm-sidecar status` lists the blocks")


async def _unblock(block_id: str, sidecars: Endpoint) -> bool:
    """A sidecar that has the block tells the rest of its fleet."""

    async def has_lifted(worker_id: int) -> bool:
        with suppress(DynamoError):
            message = Message(unblock=block_id)
            _, extras = await ask_sidecar(sidecars, worker_id, message, REPLY_SECS / 2)
            return extras.has_unblocked
        return False

    return any(await asyncio.gather(*map(has_lifted, sidecars.instances)))


def find_request(wanted: str, place: Place, timeout_secs: float) -> list[dict[str, Any]]:
    """What each worker knows of that request."""
    # The frontend puts one of these before the id of an answer.
    work = partial(_find_request, re.sub("^(chatcmpl|cmpl)-", "", wanted))
    return in_child(timeout_secs, with_sidecars, place, work) or []


async def _find_request(wanted: str, sidecars: Endpoint) -> list[dict[str, Any]]:
    async def known_to(worker_id: int) -> list[dict[str, Any]]:
        with suppress(DynamoError):
            message = Message(request_id=wanted)
            report, extras = await ask_sidecar(sidecars, worker_id, message, REPLY_SECS / 2)
            worker = {
                "worker_id_hex": worker_name(worker_id),
                "role": report.role,
                "host": report.host,
            }
            return [worker | shown for shown in extras.requests]
        return []

    found = await asyncio.gather(*map(known_to, sidecars.instances))
    return sorted(
        (shown for of_one in found for shown in of_one), key=lambda s: s["role"] != "prefill"
    )
