"""Passes a request on to a peer, once, and relays that peer's answer."""

import asyncio
import logging
import random
import time
from collections import Counter, deque
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Any

from sidecar.common import REPLY_SECS, worker_name
from sidecar.common.tasks import spawn
from sidecar.dynamo_io.errors import DynamoError, Failed, Overloaded, Refused
from sidecar.dynamo_io.runtime import Context
from sidecar.worker.membership.peers import Peers
from sidecar.worker.membership.report import Message
from sidecar.worker.membership.suspects import Suspects
from sidecar.worker.requests.request import MAX_BACKLOG, Phase, Request
from sidecar.worker.translate.dynamo_request import LINK_KEY, Note, read_request
from sidecar.worker.translate.errors import ErrorKind, RequestError, rejection
from sidecar.worker.translate.handoff import HELD_KEY, PREFILL_KEY
from sidecar.worker.translate.stream import Chunk

# A full peer may have room again this soon. One that has failed is avoided for REPLY_SECS.
_FULL_FOR_SECS = 0.5
_KEPT_RESULTS = 256
# The Rust sidecar answers a request with any of these with a 400.
_ONLY_OURS = {
    "output_options": ("prompt_logprobs",),
    "routing": ("cache_salt", "priority"),
    "sampling_options": ("include_stop_str_in_output",),
}


@dataclass
class Result:
    at: float
    peer: int
    is_served: bool


@dataclass
class _PeerCall:
    """Stands in for a request's engine call."""

    context: Context
    relay: "asyncio.Future[None] | None" = None

    def cancel(self) -> None:
        self.context.stop_generating()
        if self.relay:
            self.relay.cancel()

    def pause(self) -> None:
        """The relay itself waits for a slow client."""

    resume = pause


def _needs_our_sidecar(raw: dict[str, Any]) -> bool:
    sampling = read_request(raw).sampling_options
    given = ((raw.get(part) or {}).get(key) for part, keys in _ONLY_OURS.items() for key in keys)
    has_choice = sampling.guided_decoding and sampling.guided_decoding.choice
    is_plain = (sampling.n or 1) == 1 and not has_choice and not raw.get("multi_modal_data")
    return not is_plain or any(value is not None for value in given)


class Passing:
    """Chooses peers and calls them as a frontend does, so any kind of worker will do."""

    def __init__(self, peers: Peers, suspects: Suspects) -> None:
        self.results: deque[Result] = deque(maxlen=_KEPT_RESULTS)
        self._peers = peers
        self._suspects = suspects
        self._open = Counter[int]()
        self._full_until: dict[int, float] = {}

    def may_pass(self, request: Request) -> bool:
        error = request.error
        if request.handoff:
            was_refused = error and error.kind is ErrorKind.OVERLOADED and error.before_transfer
            if (request.reached_engine and not was_refused) or time.monotonic() >= request.claim_by:
                return False
        if not (raw := request.raw) or raw.get("_HEALTH_CHECK") or not request.context:
            return False
        # The router itself names the prefill worker, so only these show a client's choice.
        routing = raw.get("routing") or {}
        is_pinned = routing.get("backend_instance_id") or routing.get("decode_worker_id")
        was_passed = request.note.was_passed or self._suspects.was_passed(request.id)
        return not (is_pinned or was_passed or request.tokens or request.cancelled)

    async def choose(self, request: Request) -> int | None:
        """The least busy of those that the router could have chosen."""
        if not (self.may_pass(request) and (raw := request.raw)):
            return None
        cards = await self._peers.allowed(raw.get("routing") or {})
        now = time.monotonic()
        self._full_until = {peer: at for peer, at in self._full_until.items() if at > now}
        peers = [peer for peer in cards if peer not in self._full_until]
        if not all(cards[peer].is_ours for peer in peers) and _needs_our_sidecar(raw):
            peers = [peer for peer in peers if cards[peer].is_ours]
        recent = (result for result in self.results if result.at > now - REPLY_SECS)
        failed = {result.peer for result in recent if not result.is_served}
        is_wanted = request.context and not request.context.is_stopped() and self.may_pass(request)
        order = {peer: (peer in failed, self._open[peer], random.random()) for peer in peers}
        return min(order, key=order.__getitem__, default=None) if is_wanted else None

    def tell_of_failed_retry(self, allowed_by: str) -> None:
        spawn(self._peers.tell(int(allowed_by, 16), Message(retry_has_failed=True)))

    async def pass_on(self, request: Request, peer: int) -> None:
        """For a request whose own call is over. Returns when the peer's answer has ended."""
        assert request.context
        request.log(logging.INFO, f"passing it on to worker {worker_name(peer)}: {request.error}")
        request.note = replace(request.note, was_passed=True)
        raw: Chunk = request.original() | {"migration_link": request.note.as_link()}
        # The rank was chosen among ours.
        raw["routing"] = (raw.get("routing") or {}) | {"dp_rank": None, "prefill_dp_rank": None}
        if handoff := request.handoff:
            held_secs = request.arrived_at + handoff.held_secs - time.monotonic()
            raw["prefill_result"]["disaggregated_params"][HELD_KEY] = held_secs
        call = _PeerCall(request.context.detached(request.id))
        request.follow(call)
        spawn(self._relay(request, peer, raw, call))
        del raw
        await request.answered
        if request.error and request.error.kind.migrates and request.stream.plan.is_prefill:
            await self._suspects.tell_of_passing(request.id)

    async def _relay(self, request: Request, peer: int, raw: Chunk, call: _PeerCall) -> None:
        self._open[peer] += 1
        try:
            # Not cancelled until the peer has the request, since it must settle a handoff.
            chunks = await self._peers.endpoint.stream(peer, raw, call.context)
            raw.clear()
            request.reached_peer = True
            call.relay = asyncio.current_task()
            async with aclosing(chunks):
                while request.phase is Phase.PASSED_ON and (chunk := await anext(chunks, None)):
                    if self._put(request, peer, chunk) >= MAX_BACKLOG:
                        await request.sink.delivered()
            error = RequestError(ErrorKind.INCOMPLETE, "the peer has cut its answer short")
        except DynamoError as raised:
            error = self._error_of(raised, peer)
        except Exception as raised:  # noqa: BLE001 - a bug fails this request alone
            error = request.as_error(raised)
        finally:
            self._open -= Counter([peer])
        call.relay = None
        if request.phase is Phase.PASSED_ON:
            if request.stream.complete or error.kind is not ErrorKind.OVERLOADED:
                self.results.append(Result(time.monotonic(), peer, request.stream.complete))
            request.fail(error)

    def _put(self, request: Request, peer: int, chunk: Chunk) -> int:
        if note := Note.of_link(chunk.get(LINK_KEY)):
            request.note = note
        if handoff := chunk.get("disaggregated_params"):
            handoff[PREFILL_KEY] = worker_name(peer)
        # A Rust sidecar ends its streams so when it stops, and that would pass for a whole answer.
        if chunk.get("finish_reason") not in (None, "stop", "length", "eos"):
            raise DynamoError("it has ended the request itself")
        return request.relay(chunk)

    def _error_of(self, error: DynamoError, peer: int) -> RequestError:
        if isinstance(error, Refused):
            return rejection(str(error))
        kind = ErrorKind.FAILED if isinstance(error, Failed) else ErrorKind.INCOMPLETE
        if isinstance(error, Overloaded):
            kind = ErrorKind.OVERLOADED
            self._full_until[peer] = time.monotonic() + _FULL_FOR_SECS
        return RequestError(kind, f"it was passed on to worker {worker_name(peer)}: {error}")
