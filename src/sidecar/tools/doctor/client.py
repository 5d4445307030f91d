"""The engine that is being checked, reached through the sidecar's own client and converters."""

import asyncio
import random
import secrets
import time
from typing import Any

from sidecar.common import REPLY_SECS
from sidecar.openengine.control import Control, ControlError
from sidecar.openengine.handshake import EngineInfo
from sidecar.openengine.pool import Pool
from sidecar.openengine.v1 import generation_pb2 as pb
from sidecar.tools import expect
from sidecar.worker.config import Config
from sidecar.worker.constraints.guided import constrain
from sidecar.worker.engine_settings import EngineSettings
from sidecar.worker.translate.dynamo_request import DynamoRequest, read_request
from sidecar.worker.translate.errors import RequestError, from_event, from_status
from sidecar.worker.translate.handoff import PrefillStream
from sidecar.worker.translate.plan import Plan, translate
from sidecar.worker.translate.stream import AnswerStream, Chunk

# For the engine to end a cancelled request, and free its blocks.
FREED_WITHIN_SECS = REPLY_SECS
# Ordinary tokens in every vocabulary that we know of.
SAFE_IDS = range(300, 1000)


class EngineCall:
    """One Generate call, as a check sees it."""

    def __init__(self, pool: Pool, plan: Plan) -> None:
        self.plan = plan
        self.payloads: list[bytes] = []
        self.code = self.details = ""
        self.first_event_ms = 0.0
        self._sent_at = time.monotonic()
        self._begun = asyncio.Event()
        self._ended = asyncio.Event()
        self.cancel = pool.generate(plan.payload, plan.metadata, self).cancel

    def on_messages(self, payloads: list[bytes]) -> None:
        self.first_event_ms = self.first_event_ms or (time.monotonic() - self._sent_at) * 1000
        self.payloads += payloads
        self._begun.set()

    def on_status(self, code: str, details: str) -> None:
        self.code = code
        self.details = details
        self._begun.set()
        self._ended.set()

    async def begun(self) -> "EngineCall":
        await self._begun.wait()
        return self

    async def running(self) -> "EngineCall":
        if failure := (await self.begun()).failure:
            raise failure
        return self

    async def ended(self) -> "EngineCall":
        await self._ended.wait()
        return self

    async def served(self) -> "EngineCall":
        if failure := (await self.ended()).failure:
            raise failure
        return self

    @property
    def events(self) -> list[pb.GenerateResponse]:
        return list(map(pb.GenerateResponse.FromString, self.payloads))

    @property
    def tokens(self) -> list[int]:
        return [token.token_id for event in self.events for token in event.token.tokens]

    @property
    def finish(self) -> pb.GenerationFinished:
        finishes = [event.finished for event in self.events if event.HasField("finished")]
        expect(finishes, "the stream has no finish")
        return finishes[-1]

    @property
    def usage(self) -> pb.Usage:
        return self.events[-1].usage if self.payloads else pb.Usage()

    @property
    def failure(self) -> RequestError | None:
        """As the sidecar's error table reads it."""
        for event in self.events:
            if event.HasField("error"):
                return from_event(event.error)
        return from_status(self.code, self.details) if self.code not in ("", "OK") else None

    async def chunks(self) -> list[Chunk]:
        """Through the sidecar's own state machine, which raises RequestError at any fault."""
        await self.ended()
        stream = PrefillStream(self.plan) if self.plan.is_prefill else AnswerStream(self.plan)
        chunks: list[Chunk] = []
        for payload in self.payloads:
            chunks += [] if stream.complete else stream.receive(payload)
        return chunks + stream.receive_status(self.code, self.details)


def new_id() -> str:
    return f"doctor-{secrets.token_hex(8)}"


def new_prompt(length: int = 16) -> list[int]:
    """One that no cache holds."""
    return random.choices(SAFE_IDS, k=length)


def dynamo_request(
    prompt: list[int] | None = None, max_tokens: int = 4, **parts: Any
) -> DynamoRequest:
    """Greedy, of a fixed length and salted as a health check, unless `parts` says otherwise."""
    stopping = {"max_tokens": max_tokens, "ignore_eos": True, **parts.pop("stop_conditions", {})}
    usual = {"token_ids": prompt or new_prompt(), "sampling_options": {"temperature": 0.0}}
    return read_request({**usual, "stop_conditions": stopping, "_HEALTH_CHECK": True, **parts})


class EngineClient:
    # The first checks fill these in.
    info: EngineInfo
    settings: EngineSettings

    def __init__(self, config: Config, timeout_secs: float) -> None:
        self.timeout_secs = timeout_secs
        self.config = config
        address = config.grpc_endpoint
        self.control = Control(address, REPLY_SECS)
        self.pool = Pool.to(address, config.grpc_transport, 1, REPLY_SECS)
        self.only_prefills = False
        self._calls: list[EngineCall] = []

    @property
    def block_size(self) -> int:
        return self.settings.block_size or 32

    @property
    def long_answer(self) -> int:
        """Tokens that take a real engine many seconds."""
        return min(self.settings.context_length - 16, 16384)

    def plan(self, request: DynamoRequest, *, is_prefill: bool = False) -> Plan:
        plan = translate(request, new_id(), self.settings, {}, is_prefill=is_prefill)
        constrain(plan, request, self.settings, self.config.dyn_reasoning_parser)
        return plan

    def send(self, plan: Plan) -> EngineCall:
        self._calls.append(call := EngineCall(self.pool, plan))
        return call

    def ask(self, prompt: list[int] | None = None, max_tokens: int = 4, **parts: Any) -> EngineCall:
        return self.send(self.plan(dynamo_request(prompt, max_tokens, **parts)))

    async def idle_blocks(self) -> int | None:
        """KV blocks in use, or None when the engine does not say or has other work."""
        if self.only_prefills:
            return None
        # The engine may take its sample only in a step, and keeps it for 0.1 s.
        await self.ask(max_tokens=1).served()
        await asyncio.sleep(0.25)
        try:
            sample = await self.control.load(REPLY_SECS)
        except ControlError:
            return None
        is_idle = sample.HasField("used_kv_blocks") and not sample.running_requests
        return sample.used_kv_blocks if is_idle else None

    async def frees_blocks(self, down_to: int) -> bool | None:
        """None when other work hides the answer."""
        deadline = time.monotonic() + FREED_WITHIN_SECS
        samples = []
        while time.monotonic() < deadline:
            if (used := await self.idle_blocks()) is not None and used <= down_to:
                return True
            samples.append(used)
        return None if None in samples else False

    def cancel_calls(self) -> None:
        while self._calls:
            self._calls.pop().cancel()

    async def close(self) -> None:
        self.cancel_calls()
        await self.pool.close()
        await self.control.close()
