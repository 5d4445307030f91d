"""What a sidecar is asked by `status`, `cordon` and its peers, and where it answers.

That is on a Dynamo endpoint, and on a Unix socket for commands that run beside it. Neither the
probe port nor the metrics port takes these messages, since many more can reach those.
"""

import asyncio
import logging
import os
import socket
import struct
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from typing import Any

import msgspec

from sidecar.common import REPLY_SECS, worker_name
from sidecar.dynamo_io.errors import DynamoError
from sidecar.dynamo_io.runtime import Endpoint
from sidecar.worker.config import Config

logger = logging.getLogger(__name__)

# Read once, since a later one may be installed while we run.
VERSION = version("trtllm-sidecar")
# The same for every fleet, since Dynamo has no call that lists namespaces.
STATUS_ENDPOINT = "trtllm-sidecar.fleet.status"
# The process, user and group at the other end of a Unix socket.
_CREDENTIALS = struct.Struct("iII")


@dataclass(frozen=True)
class Block:
    id: str
    secs_left: int


@dataclass(frozen=True)
class Answer:
    """An engine's answer to a prompt of our own."""

    tokens: list[int]
    # For each of those, the likeliest tokens with their logprobs. It is empty without logprobs.
    logprobs: list[list[tuple[int, float]]]
    # None for a prompt that has no certain answer.
    is_copy: bool | None
    is_nan: bool = False


@dataclass(frozen=True)
class AnswerCheck:
    """A worker's latest check of its engine's answers."""

    prompts_id: int = 0
    answers: dict[str, Answer] = field(default_factory=dict)
    # What has been wrong in several checks.
    problem: str | None = None
    # Whether this check is wrong in a way that the model itself cannot be.
    has_fault: bool = False
    # The distance from the same engine process's first answers.
    drift: float | None = None
    # What is left unchecked, and why.
    without: list[str] = field(default_factory=list)
    age_secs: float | None = None

    def is_comparable_to(self, other: "AnswerCheck") -> bool:
        return bool(self.answers and other.answers) and self.prompts_id == other.prompts_id


@dataclass(frozen=True)
class Report:
    """None is for what is not known. Sidecars of several releases answer one `status`, so a new
    field needs a default."""

    state: str
    reason: str
    model: str | None = None
    endpoint: str | None = None
    role: str | None = None
    host: str | None = None
    probe_port: int | None = None
    sidecar_version: str | None = None
    engine_version: str | None = None
    context_length: int | None = None
    open_requests: int | None = None
    tokens_per_second: float | None = None
    # The next nine figures are of the last minute.
    recent_requests: int | None = None
    requests_per_second: float | None = None
    error_share: float | None = None
    # Medians, and 90th percentiles where there are enough requests for one.
    first_token_secs: float | None = None
    inter_token_secs: float | None = None
    first_token_p90_secs: float | None = None
    inter_token_p90_secs: float | None = None
    # The tokens of a prompt that were not cached, and of an answer.
    mean_computed_tokens: float | None = None
    mean_output_tokens: float | None = None
    kv_usage: float | None = None
    cache_hit_rate: float | None = None
    kv_event_ranks: int | None = None
    kv_event_ranks_down: int | None = None
    kv_event_losses: int | None = None
    # A leader that leaves ranks to relay-only sidecars says how many, and they name their leader.
    ranks_for_relays: int = 0
    leader_id_hex: str | None = None
    card_conflict: bool = False
    warnings: list[str] = field(default_factory=list)
    blocked_requests: list[Block] = field(default_factory=list)
    engine_settings: dict[str, str] = field(default_factory=dict)
    kv_cache_tokens: int | None = None
    answer_check: AnswerCheck | None = None


@dataclass(frozen=True)
class Notice:
    """A worker's word to its peers that it is out of routing, or back."""

    worker_id_hex: str
    report: Report


@dataclass(frozen=True)
class Suspect:
    """A request that was in an engine when that failed."""

    key: str
    fingerprint: str
    # In how many failures it was. With 0 it has been cleared.
    strikes: int = 0
    # How far its answer had come.
    tokens: int = 0
    on_prefill: bool = False
    is_blocked: bool = False
    version: int = 0
    # When this entry ends, and when the next copy of the request may run. In a message these are
    # seconds from now, since each host has a clock of its own.
    until: float = 0
    taken_until: float = 0
    taken_by: str = ""

    @property
    def block_id(self) -> str:
        return self.fingerprint[:8]

    @property
    def precedence(self) -> tuple[int, int, str]:
        return self.version, self.strikes, self.taken_by

    def shifted(self, secs: float) -> "Suspect":
        return replace(self, until=self.until + secs, taken_until=self.taken_until + secs)


@dataclass(frozen=True)
class Suspicions:
    fleet: str
    suspects: list[Suspect]
    wants_all: bool = False


@dataclass(frozen=True)
class Tally:
    """A worker's incidents and its whole answers, over some time."""

    failed: int
    served: int
    makes_tokens: bool = False

    @property
    def total(self) -> int:
        return self.failed + self.served

    @property
    def share(self) -> float:
        return self.failed / max(self.total, 1)


@dataclass(frozen=True)
class Message:
    """An empty one only asks for the report."""

    cordon: bool | None = None
    force: bool = False
    notice: Notice | None = None
    unblock: str | None = None
    suspicions: Suspicions | None = None
    # Asks for the tally of so many seconds.
    tally_secs: float | None = None
    # Asks for a new check of answers, unless one has begun within so many seconds.
    answers_within_secs: float | None = None
    # Asks what is known of the request with this id.
    request_id: str | None = None
    # To the worker that has let a request migrate.
    retry_has_failed: bool = False
    # From a decode worker to a prefill worker whose transfers fail.
    accusation: str | None = None
    # From the last decode worker as it drains, or from a prefill worker that leaves with requests.
    other_leg_leaves: bool = False


@dataclass(frozen=True)
class Extras:
    """The keys of a reply beside those of the Report."""

    refusal: str | None = None
    absent_peers: list[Notice] = field(default_factory=list)
    suspicions: Suspicions | None = None
    tally: Tally | None = None
    has_unblocked: bool = False
    requests: list[dict[str, Any]] = field(default_factory=list)


Reply = tuple[Report, Extras]
Responder = Callable[[Message], Awaitable[Reply]]


def new_report(config: Config, state: str, reason: str, **fields: Any) -> Report:
    return Report(
        state,
        reason,
        model=config.model_name,
        endpoint=config.endpoint_path,
        role="relay" if config.relay_only else config.disaggregation_mode.value,
        host=socket.gethostname(),
        probe_port=config.probe_port,
        sidecar_version=VERSION,
        **fields,
    )


def read_reply(fields: object) -> Reply:
    """Raises msgspec.ValidationError."""
    return msgspec.convert(fields, Report), msgspec.convert(fields, Extras)


async def ask_sidecar(
    sidecars: Endpoint, worker_id: int, message: Message, timeout_secs: float
) -> Reply:
    replies = await sidecars.ask(worker_id, timeout_secs, msgspec.to_builtins(message))
    try:
        return read_reply(replies[0] if replies else None)
    except msgspec.ValidationError as error:
        raise DynamoError(f"its reply is malformed: {error}") from None


async def _reply(answer: Responder, request: object) -> dict[str, Any]:
    report, extras = await answer(msgspec.convert(request, Message))
    return {**msgspec.to_builtins(report), **msgspec.to_builtins(extras)}


async def answer_the_fleet(sidecars: Endpoint, answer: Responder) -> None:
    """Runs as long as the runtime, whatever the worker's state."""

    async def generate(request: object) -> AsyncIterator[dict[str, Any]]:
        yield await _reply(answer, request)

    try:
        await sidecars.serve(generate, graceful_shutdown=False)
    except DynamoError as error:
        logger.warning("`trtllm-sidecar status` will show only this worker's card: %s", error)


def local_prefix() -> str:
    """Of the abstract sockets' names, which end in the worker's id. They go with their process.
    Pods on the host's network share such names, so the pod's id is part of them."""
    return f"trtllm-sidecar/{os.environ.get('POD_UID', '')[-63:]}/"


async def answer_locally(worker_id: int, answer: Responder) -> None:
    """Runs until cancelled. A message and its reply are one line of JSON each."""

    async def converse(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError, ValueError, asyncio.TimeoutError):
            options = socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size
            _, user, _ = _CREDENTIALS.unpack(writer.get_extra_info("socket").getsockopt(*options))
            line = await asyncio.wait_for(reader.readline(), REPLY_SECS)
            if user in (0, os.geteuid()):
                reply = await _reply(answer, msgspec.json.decode(line))
            else:
                reply = {"state": "", "reason": "", "refusal": "run this as its user, or as root"}
            if not writer.is_closing():
                writer.write(msgspec.json.encode(reply) + b"\n")

    listener = socket.socket(socket.AF_UNIX)
    listener.bind(f"\0{local_prefix()}{worker_name(worker_id)}")
    server = await asyncio.start_unix_server(converse, sock=listener)
    await server.serve_forever()
