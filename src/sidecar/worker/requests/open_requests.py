"""All open requests together: their ids, their budgets, their Aborts and their listing."""

import asyncio
import logging
import math
import re
import secrets
import time
from collections import deque
from collections.abc import Mapping
from itertools import islice
from typing import Any, NamedTuple

from sidecar.common import REPLY_SECS, descriptors
from sidecar.common.tasks import spawn
from sidecar.dynamo_io.logs import request_ids
from sidecar.dynamo_io.runtime import Context
from sidecar.openengine.control import Control, ControlError
from sidecar.openengine.pool import Pool
from sidecar.worker.engine_settings import EngineSettings
from sidecar.worker.kv_events.collector import Collector
from sidecar.worker.metrics import Metrics
from sidecar.worker.requests.egress import ResponseSink
from sidecar.worker.requests.request import Phase, Request
from sidecar.worker.translate.errors import ErrorKind, RequestError, rejection
from sidecar.worker.translate.plan import Plan

logger = logging.getLogger(__name__)

# What an open request takes with a small prompt, and a prompt logprob at its peak.
_REQUEST_BYTES = 76 << 10
_SMALL_PROMPT_BYTES = 32 << 10
_BYTES_PER_PROMPT_LOGPROB = 200
_BYTES_PER_PARSED_TOKEN = 40
_PARSED_JSON_GROWTH = 10
_RAISE_THE_LIMIT = "raise the sidecar's --memory-limit-mib"
# Dynamo itself admits 10,000 requests at once.
_AMPLE_DESCRIPTORS = 16384
# Asking each request's context this often is much cheaper than a future for each.
_CANCELLATION_POLL_SECS = 0.2
_USABLE_ID = re.compile(r"[\x21-\x7e]{1,256}")
_KEPT_ABANDONED = 16
_KEPT_TRANSFERS = 1024
# A call that comes this soon after a token can be in the step that follows it.
_NEXT_STEP_SECS = 1
_ID_KEYS = ("request_id", "x_request_id", "trace_id")
MAX_LISTED = 500
MAX_SLOWEST = 20
RECENT_SECS = 600
# So many requests that have waited so long can still be found by their ids.
_KEPT_SLOW = 1000
_SLOW_SECS = 1


class _Past(NamedTuple):
    wait_secs: float
    closed_at: float
    shown: dict[str, Any]


class OpenRequests:
    """Admits requests, sends them to the engine and counts them, on the event loop."""

    def __init__(
        self, pool: Pool, control: Control, metrics: Metrics, kv: Collector, kept_calls: int = 0
    ) -> None:
        self.pool = pool
        self.control = control
        self.metrics = metrics
        # Of the engine that requests go to. The endpoint is served only once there is one.
        self.settings: EngineSettings | None = None
        # While set, no call is started, and each request ends with this instead.
        self.refusal: RequestError | None = None
        # If this time passes, the process has been paused.
        self.awake_until = math.inf
        # The id of an engine that has to be restarted, whatever it says of its health.
        self.poisoned_engine: str | None = None
        # The latest calls that their clients left before the first token. They may still run.
        self.abandoned: deque[Request] = deque(maxlen=_KEPT_ABANDONED)
        # When the latest transfers succeeded, and from which prefill worker.
        self.transfers: deque[tuple[float, str]] = deque(maxlen=_KEPT_TRANSFERS)
        self.last_handoff_at = -math.inf
        # Those whose client has yet to get all, in the order of their arrival.
        self.with_clients: dict[Request, None] = {}
        # The latest calls that are over, until telemetry takes them.
        self.past_calls: deque[Request] = deque(maxlen=kept_calls)
        # Set whenever work ends, for the drain.
        self.changed = asyncio.Event()
        self.kv = kv
        self.budget = kv.budget
        # Those whose engine call is to come or under way, and the Aborts, by their call's id.
        self._unended: dict[str, Request] = {}
        self._aborts: dict[str, asyncio.Future[None]] = {}
        self._tokens_of_past_calls = 0
        self._last_past_token_at = 0.0
        self._slowest: list[_Past] = []
        self._slow: deque[dict[str, Any]] = deque(maxlen=_KEPT_SLOW)
        self._has_few_descriptors = descriptors.limit() < _AMPLE_DESCRIPTORS
        self._is_polling = False
        self._most_open = 0

    @property
    def is_idle(self) -> bool:
        return not (self.with_clients or self._unended or self._aborts)

    @property
    def calls(self) -> list[Request]:
        return [request for request in self._unended.values() if request.sent_at]

    @property
    def tokens_seen(self) -> int:
        return self._tokens_of_past_calls + sum(call.tokens for call in self._unended.values())

    @property
    def last_token_at(self) -> float:
        return max([self._last_past_token_at, *(call.last_token_at for call in self.calls)])

    @property
    def longest_waiting_prompt(self) -> int:
        return max((call.stream.prompt_tokens for call in self.calls if not call.tokens), default=0)

    def may_have_run(self, calls: list[Request]) -> list[Request]:
        """Of those and the abandoned calls, the clients' that did not come only after the engine
        had fallen silent."""
        calls = [call for call in (*calls, *self.abandoned) if call.context and call.has_digest]
        began = min((call.sent_at or call.arrived_at for call in calls), default=0)
        silent_since = max(began, self.last_token_at)
        is_silent = time.monotonic() > silent_since + 2 * _NEXT_STEP_SECS
        return [c for c in calls if not is_silent or c.sent_at < silent_since + _NEXT_STEP_SECS]

    def add(
        self,
        request_id: str,
        sink: ResponseSink,
        context: Context | None = None,
        trace_headers: Mapping[str, str] | None = None,
        call_id: str | None = None,
    ) -> Request:
        """With a `context`, call `close` when the client has all."""
        assert self.settings
        call_id = call_id or self._unused_id(request_id)
        request = Request(request_id, call_id, self.settings, sink, context, trace_headers or {})
        self._track(request)
        if context:
            self.with_clients[request] = None
            if not self._is_polling:
                self._poll_soon()
        return request

    def reopen(self, request: Request) -> None:
        request.reopen(self._unused_id(request.id))
        self._track(request)

    def _track(self, request: Request) -> None:
        self._unended[request.call_id] = request
        request.ended.add_done_callback(lambda _: self._on_end(request))

    async def hold(self, request: Request, plan: Plan, work: "asyncio.Future[Any]") -> bool:
        """Keeps a request back until `work` is done. Returns whether it can still be sent."""
        self._admit(request, plan, len(plan.payload), is_held=True)
        return await request.wait_for(work)

    async def run(self, request: Request, plan: Plan) -> None:
        """Until the client has been given its whole answer."""
        if time.monotonic() > self.awake_until:
            await self.hold(request, plan, spawn(_let_the_frontend_cancel(request, plan)))
        if request.phase is Phase.PREPARING:
            self.send(request, plan)
        await request.answered

    def send(self, request: Request, plan: Plan) -> None:
        salt = plan.message.kv.cache_salt or None
        payload = plan.take_payload()
        self._admit(request, plan, len(payload))
        context = request.context
        if not plan.max_tokens:
            # A request that migrates after its last token has nothing left to make.
            request.finish()
        elif context and context.is_stopped() and not request.handoff:
            request.cancel(killed=context.is_killed())
        elif self.refusal:
            request.fail(self.refusal)
        else:
            if prompts := self.kv.prompts:
                prompts.add(payload, salt)
            request.send(self.pool, payload, self._send_abort)

    def close(self, request: Request) -> None:
        del self.with_clients[request]
        request.cancel()
        is_abandoned = request.cancelled and request.sent_at and not request.tokens
        if is_abandoned and request.raw and request.ended.done():
            request.keep_digest()
            self.abandoned.append(request)
        self.changed.set()
        now = time.monotonic()
        first_token_secs = (request.first_token_at or now) - request.arrived_at
        request.longest_wait_secs = wait = max(request.longest_wait_secs, first_token_secs)
        if wait >= _SLOW_SECS:
            self._slow.append(_described(request, now, is_past=True))
        slowest = self._slowest
        if len(slowest) < MAX_SLOWEST or wait > slowest[-1].wait_secs:
            slowest.append(_Past(wait, now, _described(request, now, is_past=True)))
            slowest.sort(key=lambda past: -past.wait_secs)
            del slowest[MAX_SLOWEST:]

    def fail_all(self, error: RequestError, *, with_passed: bool = False) -> None:
        for request in [*self._unended.values(), *(self.with_clients if with_passed else ())]:
            request.fail(error)

    def sample_waits(self, log_after_secs: float) -> None:
        """Call this often. Sampling them costs a token nothing."""
        now = time.monotonic()
        self._slowest = [past for past in self._slowest if now - past.closed_at < RECENT_SECS]
        self._note_the_queue(now)
        self.count_memory()
        for request in self.with_clients:
            silent_secs = now - (request.last_token_at or request.arrived_at)
            request.longest_wait_secs = max(request.longest_wait_secs, silent_secs)
            is_logged = request.silence_logged_after == request.last_token_at
            if 0 < log_after_secs <= silent_secs and not is_logged:
                request.silence_logged_after = request.last_token_at
                request.log(
                    logging.WARNING,
                    f"no token for {silent_secs:.1f} s, and the {request.waits_for} is the slow "
                    f"side (state {request.phase.name.lower()}, {request.stream.prompt_tokens} "
                    f"prompt tokens, {request.tokens} output tokens)",
                )

    def _note_the_queue(self, now: float) -> None:
        """The engine does not say what waits. It takes prompts in order, while it has room."""
        calls = self.calls
        waiting = [call for call in calls if not call.tokens]
        batch_size = self.settings.engine.batch_size * self.settings.ranks if self.settings else 0
        room = batch_size - (len(calls) - len(waiting)) if batch_size else len(calls)
        for place, call in enumerate(waiting):
            # Transfers run side by side.
            if place >= room or (place and not call.handoff):
                call.queued_at = now

    def find(self, wanted: str) -> list[dict[str, Any]]:
        """What is known of the open or slow requests that have that as one of their ids."""
        now = time.monotonic()
        known = (*self._slow, *(past.shown for past in self._slowest))
        found = [shown for shown in known if wanted in map(shown.get, _ID_KEYS)][:1]
        ids = {r: request_ids(r.id, r.trace_headers) for r in self.with_clients}
        return found + [_described(r, now) for r in ids if wanted in ids[r].values()][:1]

    def describe(self) -> dict[str, object]:
        """For GET /requests."""
        now = time.monotonic()
        return {
            "open_requests": len(self.with_clients),
            "open": [_described(request, now) for request in islice(self.with_clients, MAX_LISTED)],
            "slowest": [
                shown | {"age_secs": round(shown["age_secs"] + now - closed_at, 3)}
                for _, closed_at, shown in self._slowest
            ],
        }

    def _unused_id(self, wanted: str) -> str:
        """A client or a migration can repeat an id, and an Abort must never reach another call."""
        if not _USABLE_ID.fullmatch(wanted):
            return secrets.token_hex(16)
        if wanted in self._unended or wanted in self._aborts:
            return f"{wanted}-{secrets.token_hex(4)}"
        return wanted

    def _admit(
        self, request: Request, plan: Plan, payload_bytes: int, *, is_held: bool = False
    ) -> None:
        """Refuses what the sidecar has no room for, with a 529, so that open work goes on."""
        request.expect(plan)
        size = payload_bytes + _PARSED_JSON_GROWTH * plan.constraint_bytes
        # Dynamo's own form of the request is kept too, for a peer or a release.
        if request.handoff or plan.media_items:
            size += payload_bytes
        if is_held:
            size += _BYTES_PER_PARSED_TOKEN * plan.prompt_tokens
        request.prompt_bytes = request.logprob_bytes = 0
        size = size if size > _SMALL_PROMPT_BYTES else 0
        logprob_bytes = plan.prompt_logprob_entries * _BYTES_PER_PROMPT_LOGPROB
        if request.context:
            self._check_room(size + logprob_bytes)
        request.prompt_bytes = size
        request.logprob_bytes = logprob_bytes

    def _check_room(self, size: int) -> None:
        """`size` is what the request takes beyond a small one."""
        budget = self.budget
        if size > budget.for_large_work:
            cause = f"the prompt, media, constraint and logprobs would take {size >> 20} MiB"
            raise rejection(cause, f"send less, or {_RAISE_THE_LIMIT}")
        # Counting walks all requests, so a small one goes by the last count while that leaves room.
        if size or len(self.with_clients) > self._most_open:
            self.count_memory()
        is_full = len(self.with_clients) > self._most_open
        if self._has_few_descriptors and descriptors.are_running_low():
            lack = "few file descriptors are left", "raise the sidecar's hard limit on open files"
        elif is_full or (size and budget.used + size > budget.for_large_work):
            lack = budget.largest_share(), f"add workers, or {_RAISE_THE_LIMIT}"
        else:
            return
        cause = f"the sidecar has no room for the request: {lack[0]}"
        raise RequestError(ErrorKind.OVERLOADED, cause, lack[1])

    def count_memory(self) -> None:
        self.budget.shares |= {
            "open requests": _REQUEST_BYTES * len(self.with_clients),
            "long prompts and media": sum(r.prompt_bytes for r in self._unended.values()),
            "prompt logprobs": sum(request.logprob_bytes for request in self.with_clients),
        }
        room = self.budget.total - self.budget.used
        self._most_open = len(self.with_clients) + room // _REQUEST_BYTES

    def _poll_soon(self) -> None:
        self._is_polling = bool(self.with_clients)
        if self._is_polling:
            asyncio.get_running_loop().call_later(_CANCELLATION_POLL_SECS, self._poll)

    def _poll(self) -> None:
        for request in self.with_clients:
            if (context := request.context) and context.is_stopped():
                request.cancel(killed=context.is_killed())
        self._poll_soon()

    def _on_end(self, request: Request) -> None:
        del self._unended[request.call_id]
        if request.sent_at:
            self._count(request)
        if request.needs_abort:
            self._send_abort(request.call_id)
        plan = request.stream.plan
        # An error may quote a constraint or a URL. No client must take a worker out that way.
        is_plain_leg = (plan.handoff or plan.is_prefill) and not (
            plan.is_guided or plan.media_items
        )
        if is_plain_leg and request.error and request.error.lasts_until_restart:
            self.poisoned_engine = request.settings.engine.server.instance_id
        self.changed.set()

    def _count(self, call: Request) -> None:
        metrics = self.metrics
        self.past_calls.append(call)
        self._last_past_token_at = max(self._last_past_token_at, call.last_token_at)
        self._tokens_of_past_calls += (tokens := call.tokens)
        # The check of a constraint is no client's work.
        if not (call.context or call.handoff):
            return
        if not tokens:
            if call.cancelled:
                metrics.recent_first_tokens.append((now := time.monotonic(), now - call.sent_at))
            return
        metrics.output_tokens.inc(tokens)
        metrics.first_token.observe(secs := call.first_token_at - call.sent_at)
        metrics.recent_first_tokens.append((call.last_token_at, secs))
        if (steps := tokens / call.stream.plan.choices - 1) >= 1:
            metrics.inter_token.observe(secs := (call.last_token_at - call.first_token_at) / steps)
            metrics.recent_inter_tokens.append((call.last_token_at, secs))
        # The prefill has counted a decode leg's prompt already.
        if not call.handoff:
            metrics.prompt_tokens.inc(call.stream.prompt_tokens)
            metrics.cached_tokens.inc(call.stream.cached_tokens)

    def _send_abort(self, call_id: str) -> None:
        if call_id not in self._aborts:
            self._aborts[call_id] = spawn(self._abort(call_id))

    async def _abort(self, call_id: str) -> None:
        try:
            await self.control.abort(call_id, REPLY_SECS)
        except ControlError as error:
            # The call is cancelled too, at the latest when its wait for the usage is over.
            logger.debug("request %s: %s", call_id, error)
        finally:
            del self._aborts[call_id]
            self.changed.set()


async def _let_the_frontend_cancel(request: Request, plan: Plan) -> None:
    """Clients may have left while this process was paused. Of some, the frontend tells us only
    once it has had a chunk or two. A prefill may send no empty one."""
    for _ in range(5):
        if request.phase is Phase.PREPARING and not plan.is_prefill:
            request.sink.put({"token_ids": [], "index": 0})
        await asyncio.sleep(_CANCELLATION_POLL_SECS)


def _described(request: Request, now: float, *, is_past: bool = False) -> dict[str, Any]:
    shown: dict[str, Any] = {
        **request_ids(request.id, request.trace_headers),
        "state": request.outcome if is_past else request.phase.name.lower(),
        "prompt_tokens": request.stream.prompt_tokens,
        "output_tokens": request.tokens,
        "age_secs": now - request.arrived_at,
        "first_token_secs": request.first_token_at - request.arrived_at if request.tokens else None,
        "longest_wait_secs": request.longest_wait_secs,
        "cached_tokens": request.stream.cached_tokens,
    }
    if request.sent_at:
        began = max(request.sent_at, request.queued_at)
        shown["queue_secs"] = began - request.arrived_at
        work = "transfer_secs" if request.handoff else "prefill_secs"
        shown[work] = max(0.0, (request.first_token_at or now) - began)
    if is_past:
        shown["duration_secs"] = shown["age_secs"]
    else:
        shown["waits_for"] = request.waits_for
        shown["silent_secs"] = now - (request.last_token_at or request.arrived_at)
    return {key: round(v, 3) if isinstance(v, float) else v for key, v in shown.items()}
