"""Asks discovery, the sidecars and a frontend what they know."""

import asyncio
import multiprocessing
import os
import signal
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import msgspec
import uvloop

from sidecar.common import Role, printable
from sidecar.common.fetching import FetchFailed
from sidecar.common.timing import REPLY_SECS
from sidecar.config.settings import Place
from sidecar.dynamo_io.cards import CardWatch
from sidecar.dynamo_io.errors import DynamoError
from sidecar.dynamo_io.frontend import listed_endpoints, listed_models
from sidecar.dynamo_io.runtime import Endpoint, Runtime
from sidecar.dynamo_io.servers import addresses_in, unreachable_server
from sidecar.membership.conflicts import CardSummary, summaries
from sidecar.membership.report import STATUS_ENDPOINT, Report

# The states of a worker that has not told us its own.
LISTED = "listed"
UNLISTED = "unlisted"
SILENT = "silent"

# On Kubernetes, a new watch returns before it has its first listing.
_LISTING_SECS = 1
# Well inside the default --timeout-secs, so that a frozen sidecar does not hide the others.
_ANSWER_SECS = REPLY_SECS / 2
# In a worker's pod, these are the sidecar's ports and its identity.
_NOT_OURS = ("DYN_SYSTEM_PORT", "DYN_TCP_RPC_PORT", "DYN_TCP_RESPONSE_STREAM_PORT")
_OUR_POD = {"POD_NAME": "trtllm-sidecar-status", "POD_UID": "trtllm-sidecar-status"}


@dataclass(frozen=True)
class Member:
    worker_id: int
    report: Report
    card: CardSummary | None = None

    @property
    def namespace(self) -> str:
        return (self.report.endpoint or "").partition(".")[0]

    @property
    def takes_requests(self) -> bool:
        return self.report.state in ("serving", LISTED)


@dataclass
class Survey:
    looked_in: str
    members: list[Member] = field(default_factory=list)
    discovery_problem: str | None = None
    # What the frontend lists, if one was asked and has answered.
    frontend_models: list[str] | None = None
    frontend_problem: str | None = None


def take_survey(place: Place, frontend_url: str | None, timeout_secs: float) -> Survey:
    """In a child process, since Dynamo waits for a frozen server with the interpreter locked."""
    limit = timeout_secs + 2 * _LISTING_SECS
    with multiprocessing.get_context("spawn").Pool(1, _prepare_process, (limit,)) as pool:
        try:
            return pool.apply_async(_run, (place, frontend_url)).get(limit)
        except multiprocessing.TimeoutError:
            problem = f"no answer in {timeout_secs:g} s; check that server, or raise --timeout-secs"
            return Survey(_where(place), discovery_problem=problem)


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


def _run(place: Place, frontend_url: str | None) -> Survey:
    survey = Survey(_where(place))
    paths: set[str] = set()
    if frontend_url:
        try:
            survey.frontend_models = listed_models(frontend_url)
            paths = listed_endpoints(frontend_url)
        except FetchFailed as error:
            if survey.frontend_models is None:
                survey.frontend_problem = f"the frontend at {frontend_url} cannot be read: {error}"
            else:  # a gateway may hide /health
                survey.looked_in += f", but not at the frontend's /health ({error})"
    try:
        # The loop stays open, since Dynamo's threads use it to the end.
        uvloop.new_event_loop().run_until_complete(_read_discovery(place, paths, survey))
    except DynamoError as error:
        survey.discovery_problem = f"{error}; use the workers' flags and variables"
    return survey


def _folder() -> str:
    return os.environ.get("DYN_FILE_KV") or os.path.join(tempfile.gettempdir(), "dynamo_store_kv")


def _where(place: Place) -> str:
    backend = {
        "etcd": f"etcd at {addresses_in('ETCD_ENDPOINTS')}",
        "file": f"the folder {_folder()}",
        "kubernetes": f"the Kubernetes namespace {os.environ.get('POD_NAMESPACE', 'default')}",
        "mem": "this process's own memory",
    }[place.discovery_backend]
    namespace = _chosen_namespace(place)
    return printable(f"{backend}, Dynamo namespace {namespace}" if namespace else backend)


def _chosen_namespace(place: Place) -> str | None:
    return None if place.sources["namespace"] == "default" else place.namespace


async def _read_discovery(place: Place, paths: set[str], survey: Survey) -> None:
    # Dynamo would wait for a NATS server that is named, even when no plane uses it.
    if not place.planes.use_nats:
        os.environ.pop("NATS_SERVER", None)
    survey.discovery_problem = await unreachable_server(place.planes)
    # Dynamo would make a folder that is missing.
    if survey.discovery_problem or (
        place.discovery_backend == "file" and not os.path.isdir(_folder())
    ):
        return
    runtime = Runtime(place.planes)
    await (sidecars := Endpoint(runtime, STATUS_ENDPOINT)).watch()
    await asyncio.sleep(_LISTING_SECS)
    ids = sidecars.instances
    answers = await asyncio.gather(*(_ask(sidecars, worker_id) for worker_id in ids))
    members = {member.worker_id: member for member in answers}
    paths |= {member.report.endpoint for member in answers if member.report.endpoint}
    readings = (_read_cards(Endpoint(runtime, path)) for path in _with_usual_paths(place, paths))
    for from_cards in await asyncio.gather(*readings):
        for member in from_cards:
            members[member.worker_id] = _combined(members.get(member.worker_id), member)
    chosen = _chosen_namespace(place)
    survey.members = [
        member
        for member in members.values()
        # A sidecar that is silent and has no card may be in any namespace.
        if not chosen or not member.namespace or f"{member.namespace}-".startswith(f"{chosen}-")
    ]


def _with_usual_paths(place: Place, paths: Iterable[str]) -> set[str]:
    own = place.own_path(Role.AGGREGATED)
    found = {*paths, own} - {STATUS_ENDPOINT}
    names = {"generate", own.rpartition(".")[2]}
    namespaces = {path.partition(".")[0] for path in found}
    components = ("backend", "prefill")
    return found | {f"{n}.{c}.{name}" for n in namespaces for c in components for name in names}


async def _ask(sidecars: Endpoint, worker_id: int) -> Member:
    try:
        (fields,) = await sidecars.ask(worker_id, _ANSWER_SECS) or [None]
        return Member(worker_id, msgspec.convert(fields, Report))
    except (DynamoError, msgspec.ValidationError) as error:
        reason = f"its sidecar gives no report ({printable(error, 200)})"
        return Member(worker_id, Report(SILENT, reason))


async def _read_cards(endpoint: Endpoint) -> list[Member]:
    watch = CardWatch(endpoint)
    await endpoint.watch()
    members = []
    for worker_id, card in summaries(await watch.read()).items():
        listed = worker_id in endpoint.instances
        report = Report(
            LISTED if listed else UNLISTED,
            "only its model card is known" if listed else "it has a model card, but no instance",
            model=card.model_name,
            endpoint=endpoint.path,
            role=Role.AGGREGATED.value if card.worker_type == "aggregated" else card.worker_type,
            context_length=card.context_length,
        )
        members.append(Member(worker_id, report, card))
    return members


def _combined(asked: Member | None, from_card: Member) -> Member:
    if asked is None:
        return from_card
    if asked.report.state == SILENT:
        report = replace(from_card.report, state=SILENT, reason=asked.report.reason)
        return replace(from_card, report=report)
    return replace(asked, card=from_card.card)
