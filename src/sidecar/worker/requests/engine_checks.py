"""The sidecar's own questions to its engine: is it down, does it work, does this compile?"""

import asyncio
import hashlib
import logging
import math
import re
import secrets
import time
from collections.abc import Mapping
from contextlib import suppress

from sidecar.common import POLL_SECS, REPLY_SECS, Recent, Role
from sidecar.common.tasks import spawn
from sidecar.openengine.control import ControlError
from sidecar.openengine.handshake import EngineNotReady, check_health
from sidecar.openengine.pool import Pool
from sidecar.worker.engine_settings import EngineSettings
from sidecar.worker.requests.egress import KeepingSink, ResponseSink
from sidecar.worker.requests.open_requests import OpenRequests
from sidecar.worker.requests.request import Request
from sidecar.worker.translate.dynamo_request import HEALTH_CHECK_REQUEST, read_request
from sidecar.worker.translate.errors import ErrorKind, RequestError
from sidecar.worker.translate.handoff import plan_prefill
from sidecar.worker.translate.plan import Plan, translate
from sidecar.worker.translate.stream import Chunk

logger = logging.getLogger(__name__)

_HEALTH_ATTEMPTS = 3
# A request of our own queues behind real ones. This only ends a call that was lost.
QUEUE_SECS = 35
_PREFILL = "health-prefill"


def _own_plan(settings: EngineSettings, raw: object, purpose: str = "health") -> Plan:
    call_id = f"{purpose}-{secrets.token_hex(8)}"
    plan = translate(read_request(raw), call_id, settings, {}, is_prefill=purpose == _PREFILL)
    if plan.is_prefill:
        plan_prefill(plan, settings)
    return plan


async def ask_engine(
    pool: Pool, settings: EngineSettings, raw: object, timeout_secs: float, purpose: str = "health"
) -> list[Chunk]:
    """A request of our own, which counts in no metric and holds no drain. Raises RequestError."""
    plan = _own_plan(settings, raw, purpose)
    request = Request(plan.request_id, plan.request_id, settings, sink := KeepingSink())
    request.expect(plan)
    request.send(pool, plan.take_payload())
    try:
        await asyncio.wait_for(request.answered, timeout_secs)
    except asyncio.TimeoutError:
        raise RequestError(ErrorKind.TIMED_OUT, f"none came in {timeout_secs:g} s") from None
    finally:
        request.cancel()
    if request.error:
        raise request.error.copy()
    return [sink.chunks.get_nowait() for _ in range(sink.chunks.qsize())]


async def makes_prefills(pool: Pool, settings: EngineSettings, error: RequestError) -> bool:
    """After a whole request has failed with that error. Some prefill engines lack the weights for
    one, and nothing else tells. The one block of this test stays held until its timeout."""
    is_refusal = error.kind in (ErrorKind.REJECTED, ErrorKind.FAILED)
    if is_refusal and settings.config.disaggregation_mode is Role.PREFILL:
        with suppress(RequestError):
            return bool(
                await ask_engine(pool, settings, HEALTH_CHECK_REQUEST, QUEUE_SECS, _PREFILL)
            )
    return False


async def usable_sampling(
    pool: Pool, settings: EngineSettings, wanted: Mapping[str, object]
) -> dict[str, object]:
    """Without the model's values that would get every request refused, as under speculation."""

    async def refusal_of(name: str) -> RequestError | None:
        raw = HEALTH_CHECK_REQUEST | {"sampling_options": {name: wanted[name]}}
        for _ in range(_HEALTH_ATTEMPTS):
            try:
                await ask_engine(pool, settings, raw, QUEUE_SECS)
                break
            except RequestError as error:
                if error.kind is ErrorKind.REJECTED:
                    return error
        return None

    refusals = dict(zip(wanted, await asyncio.gather(*map(refusal_of, wanted)), strict=True))
    for name, refusal in refusals.items():
        if refusal:
            logger.warning("%s of generation_config.json is left out: %s", name, refusal.cause)
    return {name: value for name, value in wanted.items() if not refusals[name]}


class EngineChecks:
    """Asks on the event loop. Requests with the same question share one call."""

    def __init__(self, requests: OpenRequests) -> None:
        self._requests = requests
        self._health_check: asyncio.Future[bool] | None = None
        self._test: asyncio.Future[bool] | None = None
        self._worked_at = self._failed_at = -math.inf
        # The engine of which we know whether it takes whole requests, and its refusal if not.
        self._known_engine: str | None = None
        self._refusal: str | None = None
        # Each by a hash of the engine's id and the constraint.
        self._compiled = Recent[bytes, bool](4096)
        self._compiling: dict[bytes, Request] = {}

    async def check_constraint(self, request: Request, plan: Plan) -> None:
        """Compiles a decode leg's new constraint in a one-token request, which fails alone if that
        does not work. The engine keeps what it has compiled, so this costs a step."""
        guided = plan.message.guided
        engine_id = request.settings.engine.server.instance_id.encode()
        key = hashlib.sha256(engine_id + guided.SerializeToString()).digest()
        if key in self._compiled:
            self._compiled[key] = True
            return
        check = self._compiling.get(key) or self._compile(key, plan, request.settings)
        if await self._requests.hold(request, plan, check.ended) and (error := check.error):
            if not request.drops_constraint_for(error):
                # The engine has seen the constraint, which may be what it has failed on.
                request.reached_engine = bool(check.sent_at) and error.may_be_engines_fault
                raise error.copy()
            plan.drop_constraint()

    def _compile(self, key: bytes, wanted: Plan, settings: EngineSettings) -> Request:
        plan = _own_plan(settings, HEALTH_CHECK_REQUEST)
        plan.message.guided.CopyFrom(wanted.message.guided)
        plan.compile_secs = wanted.compile_secs
        self._compiling[key] = check = self._requests.add(plan.request_id, ResponseSink())

        def note_result(_: object) -> None:
            if not self._compiling.pop(key).error:
                self._compiled[key] = True

        check.ended.add_done_callback(note_result)
        self._requests.send(check, plan)
        return check

    def only_prefills(self, settings: EngineSettings) -> bool:
        return bool(self._refusal) and settings.engine.server.instance_id == self._known_engine

    async def make_test_token(self, settings: EngineSettings, timeout_secs: float) -> None:
        """Shows that an idle engine works, or raises RequestError. The engine's own probe has an
        unsalted prompt, which can kill an attention-DP rank."""
        pool = self._requests.pool
        engine_id = settings.engine.server.instance_id
        try:
            await ask_engine(pool, settings, HEALTH_CHECK_REQUEST, timeout_secs)
        except RequestError as error:
            text = re.sub(r"\d+", "", error.cause)
            if engine_id != self._known_engine and await makes_prefills(pool, settings, error):
                self._known_engine = engine_id
                self._refusal = text
                # Once more, since the first failure may have been a passing one.
                await self.make_test_token(settings, timeout_secs)
            # That refusal comes from the engine's own loop, and so shows that it runs.
            elif not (self.only_prefills(settings) and text == self._refusal):
                raise
        else:
            self._known_engine = engine_id
            self._refusal = None

    def test_token(self) -> "asyncio.Future[bool]":
        """Whether the engine makes a token for a request that is known to be good."""
        if self._test is None or self._test.done():
            self._test = spawn(self._make_test_token())
        return self._test

    def works_since(self, moment: float) -> bool:
        """Call this until it is true. It asks for a test token."""
        if self._worked_at < moment and time.monotonic() > self._failed_at + 2 * POLL_SECS:
            self.test_token()
        return self._worked_at >= moment

    async def _make_test_token(self) -> bool:
        assert self._requests.settings
        try:
            await self.make_test_token(self._requests.settings, REPLY_SECS)
        except RequestError:
            self._failed_at = time.monotonic()
            return False
        self._worked_at = time.monotonic()
        return True

    async def engine_is_down(self) -> bool:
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
                await check_health(self._requests.control, REPLY_SECS)
                return False
            except EngineNotReady:
                return True
            except ControlError as error:
                # A server that stops cancels its calls just as a busy one sheds them.
                if error.is_unavailable or error.is_silence:
                    return error.is_unavailable
        return False
