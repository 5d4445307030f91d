"""The work in flight: each engine call until it is over."""

import asyncio
import logging
import math
import re
import secrets
from collections.abc import Callable, Iterator

from sidecar.common import REPLY_SECS
from sidecar.common.tasks import spawn
from sidecar.dynamo_io.logs import log_request
from sidecar.openengine.control import Control, ControlError
from sidecar.openengine.handshake import EngineNotReady, check_health
from sidecar.openengine.pool import Pool
from sidecar.worker.engine_settings import EngineSettings
from sidecar.worker.requests.admission import Admission
from sidecar.worker.requests.egress import ResponseSink
from sidecar.worker.requests.request import Request
from sidecar.worker.telemetry.progress import Progress
from sidecar.worker.translate.dynamo_request import read_request
from sidecar.worker.translate.errors import ErrorKind, RequestError
from sidecar.worker.translate.plan import Draft, Plan
from sidecar.worker.translate.request import draft_request
from sidecar.worker.translate.stream import AnswerStream

logger = logging.getLogger(__name__)

_USABLE_ID = re.compile(r"[\x21-\x7e]{1,256}")
_HEALTH_ATTEMPTS = 3
# One greedy token, which every role runs whole, so that no KV session is made.
PROBE_REQUEST = {
    "token_ids": [10],
    "stop_conditions": {"max_tokens": 1},
    "sampling_options": {"temperature": 0},
    "_HEALTH_CHECK": True,
}


class InFlight:
    """Owns the open calls and their Aborts, by request id. It runs on the event loop."""

    def __init__(self, pool: Pool, control: Control) -> None:
        self.admission = Admission()
        self.requests: dict[str, Request] = {}
        # While set, no call is started, and each request ends with this instead.
        self.refusal: RequestError | None = None
        self.last_handoff_at = -math.inf
        self.on_call_start: Callable[[bytes, str | None], None] = lambda _payload, _salt: None
        self.on_call_end: Callable[[Progress], None] = lambda _: None
        self._tokens_of_past_calls = 0
        self._health_check: asyncio.Future[bool] | None = None
        self.pool = pool
        self.control = control
        self._aborts: dict[str, asyncio.Future[None]] = {}

    @property
    def idle(self) -> bool:
        return not self.requests and not self._aborts

    @property
    def tokens_seen(self) -> int:
        streams = (request.stream for request in self.requests.values())
        return self._tokens_of_past_calls + sum(stream.tokens_seen for stream in streams)

    @property
    def longest_waiting_prompt(self) -> int:
        streams = (request.stream for request in self.requests.values())
        return max((s.expected.prompt_tokens for s in streams if not s.tokens_seen), default=0)

    def open_calls(self) -> Iterator[Progress]:
        return (request.progress for request in self.requests.values())

    def unused_id(self, wanted: str) -> str:
        """`wanted`, unless it is taken: a client or a migration can repeat an id, and an Abort
        for one request must never reach another."""
        if not _USABLE_ID.fullmatch(wanted):
            return secrets.token_hex(16)
        if wanted in self.requests or wanted in self._aborts:
            return f"{wanted}-{secrets.token_hex(4)}"
        return wanted

    def start(self, request: Request, plan: Plan) -> None:
        if self.refusal:
            request.fail(self.refusal)
            return
        request_id = plan.expectation.request_id
        self.on_call_start(plan.payload, plan.salt)
        request.start(self.pool, plan, lambda: self._send_abort(request_id))
        self.requests[request_id] = request
        if self.admission.hold_prompt(request_id, plan):
            request.on_first_token.append(lambda: self.admission.drop_prompt(request_id))
        request.done.add_done_callback(lambda _: self._forget(request_id))

    def fail_all(self, error: RequestError) -> None:
        for request in list(self.requests.values()):
            request.fail(error)

    async def engine_is_down(self) -> bool:
        """Asks the engine now. Requests that fail together share their calls."""
        earlier = self._health_check
        # Its "ready" may be from before this failure.
        if earlier and not earlier.done() and await asyncio.shield(earlier):
            return True
        if self._health_check is earlier:
            self._health_check = spawn(self._check_health())
        assert self._health_check
        return await asyncio.shield(self._health_check)

    async def _check_health(self) -> bool:
        for _ in range(_HEALTH_ATTEMPTS):
            try:
                await check_health(self.control, REPLY_SECS)
            except EngineNotReady:
                return True
            except ControlError as error:
                # A server that stops cancels its calls just as a busy one sheds them.
                if error.is_unavailable or error.is_silence:
                    return error.is_unavailable
            else:
                break
        return False

    def _forget(self, request_id: str) -> None:
        request = self.requests.pop(request_id)
        self.admission.drop_prompt(request_id)
        self._tokens_of_past_calls += request.stream.tokens_seen
        self.on_call_end(request.progress)
        if request.needs_abort:
            self._send_abort(request_id)

    def _send_abort(self, request_id: str) -> None:
        if request_id not in self._aborts:
            self._aborts[request_id] = spawn(self._abort(request_id))

    async def _abort(self, request_id: str) -> None:
        try:
            await self.control.abort(request_id, REPLY_SECS)
        except ControlError as error:
            # The call is cancelled too, at the latest when its wait for the usage is over.
            log_request(logger, logging.DEBUG, request_id, {}, error)
        finally:
            del self._aborts[request_id]


def draft_probe(settings: EngineSettings) -> Draft:
    request_id = f"health-{secrets.token_hex(8)}"
    return draft_request(read_request(PROBE_REQUEST), request_id, settings, {})


async def make_test_token(pool: Pool, settings: EngineSettings, timeout_secs: float) -> None:
    """Shows that an idle engine works, or raises RequestError. It counts in no metric and holds no
    drain. The engine's own probe has an unsalted prompt, which can kill an attention-DP rank."""
    plan = draft_probe(settings).plan()
    request = Request(AnswerStream(plan.expectation), ResponseSink())
    request.start(pool, plan, abort=lambda: None)
    try:
        await asyncio.wait_for(request.answered.wait(), timeout_secs)
    except asyncio.TimeoutError:
        raise RequestError(ErrorKind.TIMED_OUT, f"none came in {timeout_secs:g} s") from None
    finally:
        request.cancel()
    if request.error:
        raise RequestError(request.error.kind, str(request.error))
