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
from dynamo.runtime import Client, DistributedRuntime

from sidecar.common.fetching import FetchFailed, fetch_json
from sidecar.common.role import Role
from sidecar.common.text import printable
from sidecar.config import Config
from sidecar.lifecycle.conflicts import CardSummary
from sidecar.lifecycle.peers import CardWatch
from sidecar.lifecycle.report import STATUS_ENDPOINT, Report
from sidecar.lifecycle.runtime import create_runtime
from sidecar.lifecycle.servers import addresses_in, unreachable_server

# The states of a worker that has not told us its own.
LISTED = "listed"
UNLISTED = "unlisted"
SILENT = "silent"

# Dynamo does not say when a watch has its first listing.
_LISTING_SECS = 1
_ANSWER_SECS = 3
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


def take_survey(config: Config, frontend_url: str | None, timeout_secs: float) -> Survey:
    """In a child process, since Dynamo waits for a frozen server with the interpreter locked."""
    limit = timeout_secs + 2 * _LISTING_SECS
    with multiprocessing.get_context("spawn").Pool(1, _prepare_process, (limit,)) as pool:
        try:
            return pool.apply_async(_run, (config, frontend_url)).get(limit)
        except multiprocessing.TimeoutError:
            problem = f"no answer in {timeout_secs:g} s; check that server, or raise --timeout-secs"
            return Survey(_where(config), discovery_problem=problem)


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


def _run(config: Config, frontend_url: str | None) -> Survey:
    survey = Survey(_where(config))
    paths: set[str] = set()
    if frontend_url:
        try:
            survey.frontend_models, paths = _ask_frontend(frontend_url)
        except FetchFailed as error:
            survey.frontend_problem = f"the frontend at {frontend_url} cannot be read: {error}"
    try:
        # The loop stays open, since Dynamo's threads use it to the end.
        uvloop.new_event_loop().run_until_complete(_read_discovery(config, paths, survey))
    except Exception as error:  # Dynamo raises plain ones
        survey.discovery_problem = f"{printable(error)}; use the workers' flags and variables"
    return survey


def _folder() -> str:
    return os.environ.get("DYN_FILE_KV") or os.path.join(tempfile.gettempdir(), "dynamo_store_kv")


def _where(config: Config) -> str:
    backend = {
        "etcd": f"etcd at {addresses_in('ETCD_ENDPOINTS')}",
        "file": f"the folder {_folder()}",
        "kubernetes": f"the Kubernetes namespace {os.environ.get('POD_NAMESPACE', 'default')}",
        "mem": "this process's own memory",
    }[config.discovery_backend]
    namespace = _chosen_namespace(config)
    return printable(f"{backend}, Dynamo namespace {namespace}" if namespace else backend)


def _chosen_namespace(config: Config) -> str | None:
    return None if config.sources["namespace"] == "default" else config.namespace


def _ask_frontend(url: str) -> tuple[list[str], set[str]]:
    """Its models, and the endpoints on which it sees workers."""
    try:
        models = [str(model["id"]) for model in fetch_json(f"{url}/v1/models")["data"]]
    except (KeyError, TypeError):
        raise FetchFailed("the reply is no list of models") from None
    try:
        listed = fetch_json(f"{url}/health")["endpoints"]
        return models, {path.removeprefix("dyn://") for path in listed if path.count(".") == 2}
    except (FetchFailed, KeyError, TypeError, AttributeError):  # a gateway may hide this route
        return models, set()


async def _read_discovery(config: Config, paths: set[str], survey: Survey) -> None:
    # Dynamo would wait for a NATS server that is named, even when no plane uses it.
    if "nats" not in (config.request_plane, config.event_plane):
        os.environ.pop("NATS_SERVER", None)
    survey.discovery_problem = await unreachable_server(config)
    # Dynamo would make a folder that is missing.
    if survey.discovery_problem or (
        config.discovery_backend == "file" and not os.path.isdir(_folder())
    ):
        return
    runtime = create_runtime(config)
    sidecars = await runtime.endpoint(STATUS_ENDPOINT).client()
    await asyncio.sleep(_LISTING_SECS)
    ids = sidecars.instance_ids()
    answers = await asyncio.gather(*(_ask(sidecars, worker_id) for worker_id in ids))
    members = {member.worker_id: member for member in answers}
    paths |= {member.report.endpoint for member in answers if member.report.endpoint}
    readings = (_read_cards(runtime, config, path) for path in _with_usual_paths(config, paths))
    for from_cards in await asyncio.gather(*readings):
        for member in from_cards:
            members[member.worker_id] = _combined(members.get(member.worker_id), member)
    chosen = _chosen_namespace(config)
    survey.members = [
        member
        for member in members.values()
        # A sidecar that is silent and has no card may be in any namespace.
        if not chosen or not member.namespace or f"{member.namespace}-".startswith(f"{chosen}-")
    ]


def _with_usual_paths(config: Config, paths: Iterable[str]) -> set[str]:
    found = {*paths, config.endpoint_path} - {STATUS_ENDPOINT}
    names = {"generate", config.endpoint_path.rpartition(".")[2]}
    namespaces = {path.partition(".")[0] for path in found}
    components = ("backend", "prefill")
    return found | {f"{n}.{c}.{name}" for n in namespaces for c in components for name in names}


async def _ask(sidecars: Client, worker_id: int) -> Member:
    async def answer() -> Report:
        replies = await sidecars.direct({}, worker_id, annotated=False)
        (fields,) = [reply async for reply in replies]
        return msgspec.convert(fields, Report)

    try:
        return Member(worker_id, await asyncio.wait_for(answer(), _ANSWER_SECS))
    except Exception as error:  # Dynamo raises plain ones
        cause = printable(error, 200) or f"no answer in {_ANSWER_SECS} s"
        return Member(worker_id, Report(SILENT, f"its sidecar does not answer ({cause})"))


async def _read_cards(runtime: DistributedRuntime, config: Config, path: str) -> list[Member]:
    endpoint = runtime.endpoint(path)
    watch = CardWatch(endpoint, config.discovery_backend)
    watch.open()
    instances = await endpoint.client()
    await asyncio.sleep(_LISTING_SECS)
    members = []
    for worker_id, card in (await watch.read()).items():
        listed = worker_id in instances.instance_ids()
        report = Report(
            LISTED if listed else UNLISTED,
            "only its model card is known" if listed else "it has a model card, but no instance",
            model=card.model_name,
            endpoint=path,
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
