"""One Generate call, from dispatch to its single exit."""

import asyncio
import logging
import time
from collections.abc import Callable

from sidecar.openengine.call import Call
from sidecar.openengine.pool import Pool
from sidecar.serving.egress import ResponseSink
from sidecar.telemetry.progress import Progress
from sidecar.translate.errors import ErrorKind, RequestError
from sidecar.translate.merging import merged
from sidecar.translate.metadata import RANK_KEY
from sidecar.translate.request import Plan
from sidecar.translate.stream import AnswerStream, Chunk

logger = logging.getLogger(__name__)

# The engine sends the terminal message right behind a stop token, and the status behind that.
HOLD_SECS = 0.25
# Chunks that may wait for a slow client before we stop reading its stream.
MAX_BACKLOG = 256


class Request:
    def __init__(self, stream: AnswerStream, outlet: ResponseSink) -> None:
        self.stream = stream
        self.progress = Progress(stream.expected.prompt_tokens, stream.expected.choices)
        self.failure: RequestError | None = None
        self.status: str | None = None
        self.cancelled = False
        self.undelivered = False
        # Whether the engine may still be working on the request after the exit.
        self.needs_abort = False
        self._outlet = outlet
        self._loop = asyncio.get_running_loop()
        # The client has all that it will get. The engine call may outlast that.
        self.answered = asyncio.Event()
        self.over: asyncio.Future[None] = self._loop.create_future()
        self._call: Call | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._paused = False
        outlet.on_broken = self._on_outlet_broken

    def start(self, pool: Pool, plan: Plan) -> None:
        self.needs_abort = True
        if rank := dict(plan.metadata).get(RANK_KEY):
            self.progress.targeted_rank = int(rank)
        self._call = pool.generate(plan.payload, plan.metadata, self)

    def finish_unstarted(self) -> None:
        self._put_all(self.stream.end("length"))
        self._exit()

    def on_messages(self, payloads: list[bytes]) -> None:
        stream = self.stream
        failure = None
        if stream.complete:
            return
        chunks: list[Chunk] = []
        try:
            for payload in payloads:
                chunks += stream.receive(payload)
                if stream.complete:
                    break
        except RequestError as error:
            failure = error
        except Exception as error:
            logger.exception("request %s: cannot read a message", stream.expected.request_id)
            failure = RequestError(
                ErrorKind.FAILED, f"the sidecar failed with {type(error).__name__}"
            )
        for chunk in merged(chunks) if len(chunks) > 1 else chunks:
            if self._outlet.put(chunk) >= MAX_BACKLOG and not self._paused:
                self._pause()
        if (progress := self.progress).tokens != stream.tokens_seen:
            progress.tokens = stream.tokens_seen
            progress.last_token_at = time.monotonic()
            progress.first_token_at = progress.first_token_at or progress.last_token_at
        if failure:
            self.fail(failure)
        elif stream.complete or stream.held or self._timer:
            self._await_ending()

    def on_status(self, code: str, details: str) -> None:
        self.status = code
        # Only a lost connection leaves the engine unaware that the call is over.
        self.needs_abort = code == "UNAVAILABLE"
        try:
            self._put_all(self.stream.receive_status(code, details))
        except RequestError as failure:
            self.fail(failure)
        else:
            self._exit()

    def cancel(self, *, killed: bool = True) -> None:
        """The client has gone, or the frontend has what it needs. After a kill, nobody reads."""
        if self.answered.is_set() or self.stream.complete:
            return
        self.cancelled = True
        if not killed:
            self._put_all(self.stream.cancellation_notice())
        self.answered.set()
        self._stop_engine()

    def fail(self, failure: RequestError) -> None:
        if not self.over.done() and not self.stream.complete:
            if failure.kind.migrates and self.stream.has_every_token:
                # Only the terminal message is missing, and a retry would find no room to run.
                self._put_all(self.stream.end("length"))
            else:
                self.failure = failure
        self._exit()

    def _await_ending(self) -> None:
        stream = self.stream
        if stream.engine_runs_on:
            self._exit()
        elif stream.complete:
            # Cancelling before the status would count as a cancellation in the engine.
            self._set_timer(self._exit)
        elif stream.held and self._timer is None:
            self._set_timer(self._release_held)
        elif self._timer and not stream.held:
            self._timer.cancel()
            self._timer = None

    def _stop_engine(self) -> None:
        self._exit()

    def _exit(self) -> None:
        if self.stream.complete and not self.stream.engine_runs_on:
            self.needs_abort = False
        if self._timer:
            self._timer.cancel()
        if self._call:
            self._call.cancel()
            self._call = None
        if not self.over.done():
            self.progress.cached_tokens = self.stream.cached_tokens
            self.over.set_result(None)
        self.answered.set()

    def _put_all(self, chunks: list[Chunk]) -> None:
        for chunk in chunks:
            self._outlet.put(chunk)

    def _set_timer(self, callback: Callable[[], None], seconds: float = HOLD_SECS) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self._loop.call_later(seconds, callback)

    def _release_held(self) -> None:
        self._timer = None
        self._put_all(self.stream.release_held())

    def _pause(self) -> None:
        if self._call:
            self._paused = True
            self._call.pause()
            self._outlet.after_backlog(self._resume)

    def _resume(self) -> None:
        self._paused = False
        if self._call:
            self._call.resume()

    def _on_outlet_broken(self, error: Exception) -> None:
        self.undelivered = True
        if isinstance(error, RuntimeError):  # how Dynamo says that the client has gone
            self.cancel()
        else:
            self.failure = RequestError(ErrorKind.FAILED, f"Dynamo refused a chunk: {error}")
            self._exit()
