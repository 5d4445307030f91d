"""One request, from its arrival to its outcome."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import count
from typing import Any

from sidecar.common import printable
from sidecar.dynamo_io.logs import request_ids
from sidecar.dynamo_io.runtime import Context
from sidecar.openengine import Call
from sidecar.openengine.pool import Pool
from sidecar.openengine.v1 import generation_pb2 as pb
from sidecar.worker.constraints.thinking import MarkerFilter
from sidecar.worker.engine_settings import EngineSettings
from sidecar.worker.requests.egress import ResponseSink
from sidecar.worker.translate.dynamo_request import (
    NO_NOTE,
    DynamoRequest,
    Note,
    digest_of,
    prompt_ids,
    read_request,
)
from sidecar.worker.translate.errors import ErrorKind, RequestError
from sidecar.worker.translate.handoff import PrefillStream
from sidecar.worker.translate.plan import Handoff, Plan
from sidecar.worker.translate.stream import MAX_MERGED_TOKENS, AnswerStream, Chunk, merged

logger = logging.getLogger(__name__)

# The engine sends the terminal message right behind a stop token, and the status behind that.
HOLD_SECS = 0.25
# The engine answers an Abort in its next step, which can be another request's long prefill.
USAGE_SECS = 5
# Chunks that may wait for a slow client before we stop reading its stream.
MAX_BACKLOG = 256
# The same for long chunks, in the bytes that the engine sent.
MAX_BACKLOG_BYTES = 256 << 10
_BYTES_PER_TOKEN = 6
_MAX_KEPT_BYTES = 32 << 10
# The engine aborts a stream that is blocked this long, but we learn of it only when we read on.
STALL_SECS = 30
_NO_FIELDS = DynamoRequest()
_NO_STREAM = AnswerStream(Plan("", 0, 1))


class Phase(Enum):
    # The engine has not been called yet.
    PREPARING = auto()
    # The engine has sent nothing yet.
    WAITING = auto()
    STREAMING = auto()
    # A stop token waits for the finish behind it.
    HOLDING_STOP = auto()
    # We have ended the answer and sent Abort. Its last chunk waits for the engine's usage.
    AWAITING_USAGE = auto()
    # The answer is complete. Cancelling before the status would count as a cancellation.
    AWAITING_STATUS = auto()
    # A decode leg that nobody reads waits for its first event. Before that, a cancellation would
    # cut the transfer, and the prefill's blocks would stay held until its timeout.
    MUST_ABORT = auto()
    # A peer has the request, and we relay its answer.
    PASSED_ON = auto()
    # The engine's part is over. Chunks may still be on their way to the client.
    DELIVERING = auto()


# Looking up a member of an enum is slow before Python 3.12.
_STREAMING = Phase.STREAMING
_OWES_TOKENS = (
    Phase.PREPARING,
    Phase.WAITING,
    Phase.STREAMING,
    Phase.HOLDING_STOP,
    Phase.PASSED_ON,
)


def _new_future() -> "asyncio.Future[None]":
    return asyncio.get_running_loop().create_future()


# Without slots, so many attributes would make each token's lookups slower.
@dataclass(eq=False, repr=False, slots=True)
class Request:
    """Owns one engine call, its timer and its exit. Everything here runs on the event loop."""

    id: str
    # The name by which the engine knows it.
    call_id: str
    settings: EngineSettings
    sink: ResponseSink
    # A request of the sidecar's own has none.
    context: Context | None = None
    trace_headers: Mapping[str, str] = field(default_factory=dict)
    serial: int = field(default_factory=count().__next__)
    # What Dynamo sent, as read, until the engine is sent it.
    fields: DynamoRequest = _NO_FIELDS
    # The same as it came. Once the engine is sent it, the prompt is only in the payload, where it
    # takes a tenth of the room.
    raw: dict[str, Any] | None = None
    _payload: bytes | None = None
    _removed_mark: Sequence[int] = ()
    _digest: bytes | None = None
    note: Note = NO_NOTE
    reached_engine: bool = False
    is_passed: bool = False
    reached_peer: bool = False
    # Whether a failure on this worker has made it a suspect, or it has come blocked.
    is_suspect: bool = False
    # Whether it was let into a working engine as the only suspect.
    ran_alone: bool = False
    stream: AnswerStream = _NO_STREAM
    phase: Phase = Phase.PREPARING
    # Its shares of the memory budget.
    prompt_bytes: int = 0
    logprob_bytes: int = 0
    tells_router_of_first_token: bool = False

    # A decode leg's handoff, and the last moment at which the engine may be sent that.
    handoff: Handoff | None = None
    claim_by: float = math.inf
    # Issued, claimed, released or abandoned.
    handoff_outcome: str | None = None

    arrived_at: float = field(init=False)
    # A time is 0 until it has come.
    sent_at: float = 0.0
    first_token_at: float = 0.0
    last_token_at: float = 0.0
    answered_at: float = 0.0
    longest_wait_secs: float = 0.0
    # When it was last seen to wait behind other requests.
    queued_at: float = 0.0
    # The time of the token after which a silence was logged.
    silence_logged_after: float | None = None

    error: RequestError | None = None
    cancelled: bool = False
    # One of the metrics' OUTCOMES. It stays so if Dynamo cancels the handler's task.
    outcome: str = "cancelled"
    # Whether the engine may still be working on the request after the exit.
    needs_abort: bool = False
    # The client has all that it will get. The engine call may outlast that, until `ended`.
    answered: "asyncio.Future[None]" = field(default_factory=_new_future)
    ended: "asyncio.Future[None]" = field(default_factory=_new_future)

    _output: ResponseSink | MarkerFilter = field(init=False)
    _call: Call | None = None
    _abort: Callable[[str], None] | None = None
    _timer: asyncio.TimerHandle | None = None
    # Whether we have stopped reading its stream, because its client is behind.
    _paused: bool = False
    _backlog_bytes: int = 0
    _stall_timer: asyncio.TimerHandle | None = None

    def __post_init__(self) -> None:
        self.arrived_at = time.monotonic()
        self._output = self.sink

    @property
    def tokens(self) -> int:
        return self.stream.tokens_seen

    @property
    def computed_tokens(self) -> int:
        """A decode leg's first token is the prefill's."""
        return max(0, self.stream.tokens_seen - bool(self.handoff))

    @property
    def waits_for(self) -> str:
        if self.phase is Phase.PASSED_ON:
            return "peer"
        return "client" if self._paused or self.phase is Phase.DELIVERING else "engine"

    @property
    def has_digest(self) -> bool:
        return self.raw is not None or self._digest is not None

    @property
    def digest(self) -> bytes:
        if self._digest is None:
            self._digest = digest_of(read_request(self.original() if self._payload else self.raw))
        return self._digest

    def original(self) -> dict[str, Any]:
        """The request as Dynamo sent it, with its prompt as a list."""
        assert self.raw is not None
        if self._payload is None:
            return self.raw | {"token_ids": list(prompt_ids(self.raw["token_ids"]))}
        ids = pb.GenerateRequest.FromString(self._payload).token_ids.ids[:]
        ids[:0] = self._removed_mark
        return self.raw | {"token_ids": ids}

    def keep_digest(self) -> None:
        self._digest = self.digest

    def forget_original(self) -> None:
        self.raw = self._payload = None
        self.fields = _NO_FIELDS

    def rank(self, ranks: int) -> int:
        """The engine balances what is not targeted, so an even spread is the best guess."""
        return (self.serial if self.stream.plan.rank is None else self.stream.plan.rank) % ranks

    def log(self, level: int, message: object, bug: Exception | None = None) -> None:
        if logger.isEnabledFor(level):
            extra = {"fields": request_ids(self.id, self.trace_headers)}
            line = f"request {printable(self.id, 256)}: {message}"
            # Repeats are limited by the caller's line.
            logger.log(level, "%s", line, extra=extra, exc_info=bug, stacklevel=2)

    def expect(self, plan: Plan) -> None:
        """Gets ready for that plan's answer."""
        self.stream = PrefillStream(plan) if plan.is_prefill else AnswerStream(plan)
        if plan.missing_end or plan.may_start_marker or plan.reader:
            self._output = MarkerFilter(plan, self.sink.put)
        if plan.prompt_logprobs is not None:
            self.sink.expect_slow_chunks()

    def drops_constraint_for(self, error: RequestError) -> bool:
        """Agents pass on tools whose schemas they cannot correct. A handoff goes out only once."""
        is_dropped = self.stream.plan.constraint_is_optional and error.is_bad_constraint
        if not is_dropped or self.cancelled or (self.handoff and self.sent_at):
            return False
        self.log(logging.INFO, f"tool calls are not constrained: {error}")
        return True

    def reopen(self, call_id: str) -> None:
        """For another call, after one that has failed before its first token."""
        self.call_id = call_id
        self.fields = read_request(self.original())
        self.phase = Phase.PREPARING
        self.error = None
        self.sent_at = self.answered_at = 0.0
        self.needs_abort = False
        self.answered = _new_future()
        self.ended = _new_future()

    def follow(self, call: Call) -> None:
        """For a peer's answer, after our own call has failed before its first token."""
        self.phase = Phase.PASSED_ON
        self.is_passed = True
        self.forget_original()
        self.error = None
        self.answered_at = 0.0
        self.answered = _new_future()
        self.sink.on_broken = self.cancel
        self._call = call
        self._output = self.sink

    def relay(self, chunk: Chunk) -> int:
        """Gives the client a chunk of that answer. Returns the length of the backlog."""
        self.stream.note_relayed(chunk)
        if chunk["token_ids"] or self.stream.complete:
            self.last_token_at = time.monotonic()
            if not self.first_token_at:
                self._on_first_token()
        return self.sink.put(chunk)

    async def wait_for(self, work: "asyncio.Future[Any]") -> bool:
        """Waits for `work` in the phase PREPARING. Returns whether the request is still in it."""
        secs_left = self.claim_by - time.monotonic() if self.handoff else None
        await asyncio.wait([work, self.ended], timeout=secs_left, return_when="FIRST_COMPLETED")
        if not work.done() or time.monotonic() > self.claim_by:
            cause = "the decode worker took so long over a constraint that the handoff could expire"
            remedy = "add decode workers, or raise the engines' kv_transfer_timeout_ms"
            self.fail(RequestError(ErrorKind.OVERLOADED, cause, remedy))
        return self.phase is Phase.PREPARING

    def send(self, pool: Pool, payload: bytes, abort: Callable[[str], None] | None = None) -> None:
        self.phase = Phase.WAITING
        self.sent_at = time.monotonic()
        self.needs_abort = True
        self.reached_engine = True
        self.fields = _NO_FIELDS
        if self.raw is not None:
            self.raw["token_ids"] = None
            self._payload = payload
            self._removed_mark = self.stream.plan.removed_mark
        self._abort = abort
        self.sink.on_broken = self.cancel
        self._call = pool.generate(payload, self.stream.plan.metadata, self, self.claim_by)

    def finish(self) -> None:
        """Complete the answer with what has come, which may be nothing."""
        self._put_all(self.stream.end("length"))
        self._exit()

    def on_messages(self, payloads: list[bytes]) -> None:
        stream = self.stream
        if self.phase is _STREAMING:
            ids, messages = stream.plain_tokens(payloads)
            if messages:
                self._pass_on(ids)
                if messages == len(payloads):
                    return
                payloads = payloads[messages:]
        if not stream.complete:
            self._read(payloads)

    def _pass_on(self, ids: list[int]) -> None:
        self.last_token_at = time.monotonic()
        count = len(ids)
        while len(ids) > MAX_MERGED_TOKENS:
            self._output.put({"token_ids": ids[:MAX_MERGED_TOKENS], "index": 0})
            ids = ids[MAX_MERGED_TOKENS:]
        if (backlog := self._output.put({"token_ids": ids, "index": 0})) > 1:
            self._note_backlog(backlog, _BYTES_PER_TOKEN * count)
        else:
            self._backlog_bytes = 0

    def _read(self, payloads: list[bytes]) -> None:
        stream = self.stream
        tokens_before = stream.tokens_seen
        error = None
        chunks: list[Chunk] = []
        try:
            for payload in payloads:
                chunks += stream.receive(payload)
                if stream.complete:
                    break
        except Exception as raised:  # noqa: BLE001 - a bug fails this request alone
            error = self.as_error(raised)
        if chunks and not self.cancelled:
            self._put_or_pause(merged(chunks) if len(chunks) > 1 else chunks, payloads)
        if stream.tokens_seen != tokens_before:
            self.last_token_at = time.monotonic()
            if not self.first_token_at:
                self._on_first_token()
        if error:
            self.fail(error)
        else:
            self._follow_stream()

    def _on_first_token(self) -> None:
        self.first_token_at = self.last_token_at
        # It may yet become a suspect. Media or a large constraint are not kept for that.
        if payload := self._payload:
            if len(payload) - _BYTES_PER_TOKEN * self.stream.prompt_tokens > _MAX_KEPT_BYTES:
                self.keep_digest()
                self.forget_original()
            elif self.handoff and self.raw:
                self.raw["prefill_result"] = None
        self.prompt_bytes = min(self.prompt_bytes, len(self._payload or b""))
        if self.context and self.tells_router_of_first_token:
            self.context.notify_first_token()

    def _put_or_pause(self, chunks: list[Chunk], payloads: list[bytes]) -> None:
        for chunk in chunks:
            backlog = self._output.put(chunk)
        if backlog <= len(chunks):
            self._backlog_bytes = 0
            return
        self._note_backlog(backlog, sum(map(len, payloads)))

    def _note_backlog(self, backlog: int, further_bytes: int) -> None:
        self._backlog_bytes += further_bytes
        if (backlog >= MAX_BACKLOG or self._backlog_bytes > MAX_BACKLOG_BYTES) and not self._paused:
            self._pause()

    def on_status(self, code: str, details: str) -> None:
        # Only a lost connection leaves the engine unaware that the call is over.
        self.needs_abort = code == "UNAVAILABLE"
        try:
            self._put_all(self.stream.receive_status(code, details))
        except Exception as raised:  # noqa: BLE001 - a bug fails this request alone
            self.fail(self.as_error(raised))
        else:
            self._exit()

    def cancel(self, *, killed: bool = True) -> None:
        """The client has gone, or the frontend has what it needs. After a kill, nobody reads."""
        if self.phase is Phase.AWAITING_USAGE:
            self.finish()
        elif self.phase in _OWES_TOKENS:
            if not killed:
                self._put_all(self.stream.cancellation_notice())
            self.cancelled = True
            if self.phase is Phase.WAITING and self.handoff:
                self._mark_answered()
                self._enter(Phase.MUST_ABORT, self.handoff.held_secs, self._exit)
            else:
                self._exit()

    def fail(self, error: RequestError) -> None:
        stream = self.stream
        if self.phase is Phase.DELIVERING:
            return
        # With every token here, a retry would find no room to run.
        if (
            stream.complete
            or stream.lacks_usage
            or (error.kind.migrates and stream.has_every_token)
        ):
            self.finish()
        else:
            self.error = error
            self._exit()

    def as_error(self, raised: Exception) -> RequestError:
        if isinstance(raised, RequestError):
            return raised.detached()
        self.log(logging.ERROR, "the sidecar has a bug", raised)
        # The bug's own text could hold a prompt.
        error = RequestError(ErrorKind.FAILED, f"the sidecar failed with {type(raised).__name__}")
        error.is_bug = True
        return error

    def _follow_stream(self) -> None:
        stream = self.stream
        if self.phase is Phase.MUST_ABORT or (stream.complete and stream.engine_runs_on):
            self._exit()
        elif stream.complete:
            self._enter(Phase.AWAITING_STATUS, HOLD_SECS, self._exit)
        elif stream.lacks_usage:
            if self.phase is not Phase.AWAITING_USAGE:
                self._enter(Phase.AWAITING_USAGE, USAGE_SECS, self.finish)
                if self._abort:
                    self._abort(self.call_id)
        elif not stream.held:
            self._enter(Phase.STREAMING)
        elif self.phase is not Phase.HOLDING_STOP:
            self._enter(Phase.HOLDING_STOP, HOLD_SECS, self._release_held)

    def _enter(
        self, phase: Phase, limit_secs: float = 0, on_timeout: Callable[[], None] | None = None
    ) -> None:
        self.phase = phase
        if self._timer:
            self._timer.cancel()
        self._timer = self._later(limit_secs, on_timeout) if on_timeout else None

    def _later(self, secs: float, action: Callable[[], None]) -> asyncio.TimerHandle:
        return self.ended.get_loop().call_later(secs, action)

    def _exit(self) -> None:
        """However a request ends, it comes through here."""
        self._enter(Phase.DELIVERING)
        # Whatever points back at us goes now, so that no request waits for the cycle collector.
        self.sink.on_broken = None
        self._stop_stall_timer()
        self.needs_abort &= self.stream.engine_runs_on
        if self._call:
            self._call.cancel()
            self._call = None
        self.stream.drop_large_parts()
        if not self.ended.done():
            self.ended.set_result(None)
        self._mark_answered()

    def _mark_answered(self) -> None:
        self.answered_at = self.answered_at or time.monotonic()
        if not self.answered.done():
            self.answered.set_result(None)

    def _put_all(self, chunks: list[Chunk]) -> None:
        for chunk in () if self.cancelled else chunks:
            self._output.put(chunk)

    def _release_held(self) -> None:
        self._enter(Phase.STREAMING)
        self._put_all(self.stream.release_held())

    def _pause(self) -> None:
        if self._call:
            self._paused = True
            self._call.pause()
            self.sink.after_backlog(self._resume)
            # Prompt logprobs hold a share of a budget, which other requests wait for.
            if self.stream.plan.prompt_logprobs is not None:
                error = RequestError(ErrorKind.STALLED, "the client has stopped reading")
                self._stall_timer = self._later(STALL_SECS, lambda: self.fail(error))

    def _resume(self) -> None:
        self._paused = False
        self._stop_stall_timer()
        if self._call:
            self._call.resume()

    def _stop_stall_timer(self) -> None:
        if self._stall_timer:
            self._stall_timer.cancel()
            self._stall_timer = None
