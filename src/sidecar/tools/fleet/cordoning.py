"""Brings an operator's cordon or uncordon to a worker: beside us, or else through discovery."""

import re
import socket
from functools import partial
from pathlib import Path

import msgspec

from sidecar.common import SidecarError, printable, worker_name
from sidecar.dynamo_io.errors import DynamoError
from sidecar.dynamo_io.runtime import Endpoint
from sidecar.tools.fleet.access import in_child, where, with_sidecars
from sidecar.worker.config.settings import Place
from sidecar.worker.membership.report import (
    Extras,
    Message,
    Report,
    ask_sidecar,
    local_prefix,
    read_reply,
)

Reply = tuple[int, Report, Extras]


class NotDone(SidecarError):
    pass


def send(
    message: Message, worker_ids: set[int] | None, place: Place, timeout_secs: float
) -> tuple[str, Report]:
    """`worker_ids` are the numbers that the operator's text may stand for."""
    beside_us = _local_workers()
    if worker_ids is None:
        worker_ids = _only_one(beside_us)
    reply: Reply | None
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


def _send_locally(message: Message, worker_id: int, timeout_secs: float) -> Reply:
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
) -> Reply | None:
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
