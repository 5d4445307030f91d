"""One request, from its Generate call to its single exit."""

import asyncio
import logging
import time
from collections.abc import Callable
from enum import Enum, auto
from typing import Any

from sidecar.dynamo_io.logs import log_request
from sidecar.openengine.call import Call
from sidecar.openengine.pool import Pool
from sidecar.worker.requests.egress import ResponseSink
from sidecar.worker.telemetry.progress import Progress
from sidecar.worker.translate.errors import ErrorKind, RequestError, internal_error
from sidecar.worker.translate.markers import MarkerFilter
from sidecar.worker.translate.metadata import RANK_KEY
from sidecar.worker.translate.plan import Plan
from sidecar.worker.translate.stream import MAX_MERGED_TOKENS, AnswerStream, Chunk, merged

logger = logging.getLogger(__name__)

# The engine sends the terminal message right behind a stop token, and the status behind that.
HOLD_SECS = 0.25
# It answers an Abort in its next step, which can be another request's long prefill.
USAGE_SECS = 5
# Chunks that may wait for a slow client before we stop reading its stream.
MAX_BACKLOG = 256
# The same for long chunks, in the bytes that the engine sent.
MAX_BACKLOG_BYTES = 256 << 10
_BYTES_PER_TOKEN = 6
# The engine aborts a stream that is blocked this long, but we learn of it only when we read on.
STALL_SECS = 30


class State(Enum):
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
    DONE = auto()


# Looking up a member of an enum is slow before Python 3.12.
_STREAMING = State.STREAMING
_OWES_TOKENS = (State.WAITING, State.STREAMING, State.HOLDING_STOP)


class Request:
    """Owns one engine call, its timer and its exit. Everything here runs on the event loop."""

    def __init__(self, stream: AnswerStream, sink: ResponseSink, transfer_secs: float = 0) -> None:
        """`transfer_secs` is how long a decode leg may stay in MUST_ABORT."""
        expected = stream.expected
        self.stream = stream
        self.state = State.WAITING
        self.progress = Progress(
            expected.prompt_tokens, expected.choices, is_decode=expected.prefill is not None
        )
        self.error: RequestError | None = None
        self.cancelled = False
        # Whether the engine may still be working on the request after the exit.
        self.needs_abort = False
        self._loop = asyncio.get_running_loop()
        # The client has all that it will get. The engine call may outlast that.
        self.answered = asyncio.Event()
        self.done: asyncio.Future[None] = self._loop.create_future()
        self.on_first_token: list[Callable[[], object]] = []
        # What Dynamo sent, until the first token, if the handler may want to try it another way.
        self.for_retry: dict[str, Any] | None = None
        self._sink = sink
        self._output = MarkerFilter(expected.markers, sink.put) if expected.markers else sink
        self._transfer_secs = transfer_secs
        self._call: Call | None = None
        self._abort: Callable[[], None] = lambda: None
        self._timer: asyncio.TimerHandle | None = None
        # Whether we have stopped reading its stream, because its client is behind.
        self.paused = False
        self._backlog_bytes = 0
        self._stall_timer: asyncio.TimerHandle | None = None
        if expected.prompt_logprobs is not None:
            sink.expect_slow_chunks()

    def start(self, pool: Pool, plan: Plan, abort: Callable[[], None]) -> None:
        self.needs_abort = True
        self._abort = abort
        self._sink.on_broken = self.cancel
        if rank := dict(plan.metadata).get(RANK_KEY):
            self.progress.targeted_rank = int(rank)
        self._call = pool.generate(plan.payload, plan.metadata, self)

    def finish(self) -> None:
        """Complete the answer with what has come, which may be nothing."""
        self._put_all(self.stream.end("length"))
        self._exit()

    def on_messages(self, payloads: list[bytes]) -> None:
        stream = self.stream
        if self.state is _STREAMING:
            ids, messages = stream.plain_tokens(payloads)
            if messages:
                self._pass_on(ids)
                if messages == len(payloads):
                    return
                payloads = payloads[messages:]
        if not stream.complete:
            self._read(payloads)

    def _pass_on(self, ids: list[int]) -> None:
        progress = self.progress
        progress.tokens = self.stream.tokens_seen
        progress.further_tokens = self.stream.further_tokens
        progress.last_token_at = time.monotonic()
        size = _BYTES_PER_TOKEN * len(ids)
        while len(ids) > MAX_MERGED_TOKENS:
            self._output.put({"token_ids": ids[:MAX_MERGED_TOKENS], "index": 0})
            ids = ids[MAX_MERGED_TOKENS:]
        if (backlog := self._output.put({"token_ids": ids, "index": 0})) > 1:
            self._note_backlog(backlog, size)
        else:
            self._backlog_bytes = 0

    def _read(self, payloads: list[bytes]) -> None:
        stream = self.stream
        error = None
        chunks: list[Chunk] = []
        try:
            for payload in payloads:
                chunks += stream.receive(payload)
                if stream.complete:
                    break
        except Exception as raised:  # noqa: BLE001 - a bug fails this request alone
            error = self._as_request_error(raised)
        if chunks and not self.cancelled:
            self._put_or_pause(merged(chunks) if len(chunks) > 1 else chunks, payloads)
        if (progress := self.progress).tokens != stream.tokens_seen:
            progress.tokens = stream.tokens_seen
            progress.further_tokens = stream.further_tokens
            progress.last_token_at = time.monotonic()
            if not progress.first_token_at:
                progress.first_token_at = progress.last_token_at
                self.for_retry = None
                while self.on_first_token:
                    self.on_first_token.pop()()
        if error:
            self.fail(error)
        elif (
            self.state is not State.STREAMING
            or stream.held
            or stream.complete
            or stream.lacks_usage
        ):
            self._follow_stream()

    def _put_or_pause(self, chunks: list[Chunk], payloads: list[bytes]) -> None:
        for chunk in chunks:
            backlog = self._output.put(chunk)
        if backlog <= len(chunks):
            self._backlog_bytes = 0
            return
        self._note_backlog(backlog, sum(map(len, payloads)))

    def _note_backlog(self, backlog: int, further_bytes: int) -> None:
        self._backlog_bytes += further_bytes
        if (backlog >= MAX_BACKLOG or self._backlog_bytes > MAX_BACKLOG_BYTES) and not self.paused:
            self._pause()

    def on_status(self, code: str, details: str) -> None:
        # Only a lost connection leaves the engine unaware that the call is over.
        self.needs_abort = code == "UNAVAILABLE"
        try:
            self._put_all(self.stream.receive_status(code, details))
        except Exception as raised:  # noqa: BLE001 - a bug fails this request alone
            self.fail(self._as_request_error(raised))
        else:
            self._exit()

    def cancel(self, *, killed: bool = True) -> None:
        """The client has gone, or the frontend has what it needs. After a kill, nobody reads."""
        if self.state is State.AWAITING_USAGE:
            self.finish()
        elif self.state in _OWES_TOKENS:
            if not killed:
                self._put_all(self.stream.cancellation_notice())
            self.cancelled = True
            self.answered.set()
            if self.state is State.WAITING and self._transfer_secs:
                self._enter(State.MUST_ABORT, self._transfer_secs, self._exit)
            else:
                self._exit()

    def fail(self, error: RequestError) -> None:
        stream = self.stream
        if self.state is State.DONE:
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

    def _follow_stream(self) -> None:
        stream = self.stream
        if self.state is State.MUST_ABORT or (stream.complete and stream.engine_runs_on):
            self._exit()
        elif stream.complete:
            self._enter(State.AWAITING_STATUS, HOLD_SECS, self._exit)
        elif stream.lacks_usage:
            if self.state is not State.AWAITING_USAGE:
                self._enter(State.AWAITING_USAGE, USAGE_SECS, self.finish)
                self._abort()
        elif not stream.held:
            self._enter(State.STREAMING)
        elif self.state is not State.HOLDING_STOP:
            self._enter(State.HOLDING_STOP, HOLD_SECS, self._release_held)

    def _enter(
        self, state: State, limit_secs: float = 0, on_timeout: Callable[[], None] | None = None
    ) -> None:
        self.state = state
        if self._timer:
            self._timer.cancel()
        self._timer = self._loop.call_later(limit_secs, on_timeout) if on_timeout else None

    def _exit(self) -> None:
        self._enter(State.DONE)
        # Whatever points back at us goes now, so that no request waits for the cycle collector.
        self._sink.on_broken = None
        self._stop_stall_timer()
        self.needs_abort &= self.stream.engine_runs_on
        if self._call:
            self._call.cancel()
            self._call = None
        self.progress.prompt_tokens = self.stream.prompt_tokens
        self.progress.cached_tokens = self.stream.cached_tokens
        self.stream.drop_prompt_logprobs()
        if not self.done.done():
            self.done.set_result(None)
        self.answered.set()

    def _as_request_error(self, raised: Exception) -> RequestError:
        if isinstance(raised, RequestError):
            return raised.detached()
        request_id = self.stream.expected.request_id
        log_request(logger, logging.ERROR, request_id, {}, "cannot read its stream", bug=raised)
        return internal_error(raised)

    def _put_all(self, chunks: list[Chunk]) -> None:
        for chunk in () if self.cancelled else chunks:
            self._output.put(chunk)

    def _release_held(self) -> None:
        self._enter(State.STREAMING)
        self._put_all(self.stream.release_held())

    def _pause(self) -> None:
        if self._call:
            self.paused = True
            self._call.pause()
            self._sink.after_backlog(self._resume)
            # These hold a share of a budget, which others wait for.
            if self.stream.expected.prompt_logprobs is not None:
                error = RequestError(ErrorKind.STALLED, "the client has stopped reading")
                self._stall_timer = self._loop.call_later(STALL_SECS, self.fail, error)

    def _resume(self) -> None:
        self.paused = False
        self._stop_stall_timer()
        if self._call:
            self._call.resume()

    def _stop_stall_timer(self) -> None:
        if self._stall_timer:
            self._stall_timer.cancel()
            self._stall_timer = None
