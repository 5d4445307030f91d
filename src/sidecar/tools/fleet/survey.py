"""Asks discovery, the sidecars and a frontend what they know."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial

from sidecar.common import REPLY_SECS, Role, printable
from sidecar.common.network import FetchFailed
from sidecar.dynamo_io.cards import CardWatch
from sidecar.dynamo_io.errors import DynamoError
from sidecar.dynamo_io.frontend import listed_endpoints, listed_models
from sidecar.dynamo_io.runtime import Endpoint
from sidecar.tools.fleet import (
    NoDiscovery,
    chosen_namespace,
    in_child,
    local_reports,
    where,
    with_sidecars,
)
from sidecar.worker.config.settings import Place
from sidecar.worker.membership.conflicts import CardSummary, summaries
from sidecar.worker.membership.report import STATUS_ENDPOINT, Extras, Message, Report, ask_sidecar

# The states of a worker that has not told us its own.
LISTED = "listed"
UNLISTED = "unlisted"
SILENT = "silent"

# Well inside the default --timeout-secs, so that a frozen sidecar does not hide the others.
_ANSWER_SECS = REPLY_SECS / 2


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
    discovery_problem: NoDiscovery | None = None
    # What the frontend lists, if one was asked and has answered.
    frontend_models: list[str] | None = None
    frontend_problem: str | None = None


def take_survey(place: Place, frontend_url: str | None, timeout_secs: float) -> Survey:
    # Kubernetes hides a pod that is not ready, even from a command that runs in it.
    local = local_reports() if place.discovery_backend == "kubernetes" else ()
    beside_us = [Member(worker_id, report) for worker_id, report in local]
    try:
        return in_child(timeout_secs, _run, place, frontend_url, beside_us)
    except NoDiscovery as error:
        return Survey(where(place), discovery_problem=error)


def _run(place: Place, frontend_url: str | None, beside_us: list[Member]) -> Survey:
    survey = Survey(where(place))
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
        survey.members = (
            with_sidecars(place, partial(read_members, place, paths, beside_us=beside_us)) or []
        )
    except NoDiscovery as error:
        survey.discovery_problem = error
    return survey


async def read_members(
    place: Place, paths: set[str], sidecars: Endpoint, beside_us: Iterable[Member] = ()
) -> list[Member]:
    runtime = sidecars.runtime
    asked = await asyncio.gather(*(_ask(sidecars, worker_id) for worker_id in sidecars.instances))
    answers = [member for member, _ in asked]
    members = {member.worker_id: member for member in answers}
    if place.discovery_backend == "kubernetes":
        members = {member.worker_id: member for member in beside_us} | members
        # Kubernetes hides an ejected or cordoned worker, whose peers have its report.
        for notice in (notice for _, extras in asked for notice in extras.absent_peers):
            worker_id = int(notice.worker_id_hex, 16)
            members.setdefault(worker_id, Member(worker_id, notice.report))
    paths |= {member.report.endpoint for member in answers if member.report.endpoint}
    readings = (_read_cards(Endpoint(runtime, path)) for path in _with_usual_paths(place, paths))
    for from_cards in await asyncio.gather(*readings):
        for member in from_cards:
            members[member.worker_id] = _combined(members.get(member.worker_id), member)
    chosen = chosen_namespace(place)
    return [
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


async def _ask(sidecars: Endpoint, worker_id: int) -> tuple[Member, Extras]:
    try:
        report, extras = await ask_sidecar(sidecars, worker_id, Message(), _ANSWER_SECS)
    except DynamoError as error:
        report = Report(SILENT, f"its sidecar gives no report ({printable(error, 200)})")
        extras = Extras()
    return Member(worker_id, report), extras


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


def grouped(members: Iterable[Member], key: Callable[[Member], Hashable]) -> list[list[Member]]:
    groups = defaultdict(list)
    for member in members:
        groups[key(member)].append(member)
    return list(groups.values())


def by_model(members: Iterable[Member]) -> list[list[Member]]:
    """The frontend pairs prefill and decode only within one namespace."""
    return grouped(members, lambda member: (member.report.model, member.namespace))


def title_of(member: Member) -> str:
    return printable(f"{member.report.model} in namespace {member.namespace}", 300)
