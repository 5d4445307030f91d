"""The engine that is being checked, reached through the sidecar's own client and converters."""

import asyncio
import random
import secrets
import time
from typing import Any

from sidecar.config import Config
from sidecar.doctor.replies import Reply
from sidecar.openengine.call import Metadata
from sidecar.openengine.control import Control, ControlError
from sidecar.openengine.info import EngineInfo
from sidecar.openengine.pool import Pool
from sidecar.openengine.settings import EngineSettings
from sidecar.translate.dynamo_request import DynamoRequest, read_request
from sidecar.translate.request import Draft, Plan, draft_request

CONTROL_SECS = 10
FREED_WITHIN_SECS = 5
# Ordinary tokens in every vocabulary that we know of.
_SAFE_IDS = range(300, 1000)


def new_id() -> str:
    return f"doctor-{secrets.token_hex(8)}"


def new_prompt(length: int = 16) -> list[int]:
    """One that no cache holds."""
    return random.choices(_SAFE_IDS, k=length)


def dynamo_request(
    prompt: list[int] | None = None, max_tokens: int = 4, **parts: Any
) -> DynamoRequest:
    """Greedy, of a fixed length and salted as a probe, unless `parts` says otherwise."""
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
        self.control = Control(address, CONTROL_SECS)
        self.pool = Pool.to(address, config.grpc_transport, 1, CONTROL_SECS)
        self._replies: list[Reply] = []

    @property
    def block_size(self) -> int:
        return self.settings.block_size or 32

    @property
    def long_answer(self) -> int:
        """Tokens that take a real engine many seconds."""
        return min(self.settings.context_length - 16, 16384)

    def draft(self, request: DynamoRequest, *, prefill: bool = False) -> Draft:
        return draft_request(request, new_id(), self.settings, {}, prefill=prefill)

    def send(self, plan: Plan) -> Reply:
        self._replies.append(reply := Reply(self.pool, plan.payload, plan.metadata))
        return reply

    def send_draft(self, draft: Draft, metadata: Metadata = ()) -> Reply:
        plan = draft.plan()
        return self.send(Plan(plan.payload, (*plan.metadata, *metadata), plan.expectation))

    def ask(self, prompt: list[int] | None = None, max_tokens: int = 4, **parts: Any) -> Reply:
        return self.send_draft(self.draft(dynamo_request(prompt, max_tokens, **parts)))

    async def idle_blocks(self) -> int | None:
        """KV blocks in use, or None when the engine does not say or has other work."""
        # The engine may take its sample only in a step, and keeps it for 0.1 s.
        await self.ask(max_tokens=1).served()
        await asyncio.sleep(0.25)
        try:
            sample = await self.control.load(CONTROL_SECS)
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
        while self._replies:
            self._replies.pop().call.cancel()

    async def close(self) -> None:
        self.cancel_calls()
        await self.pool.close()
        await self.control.close()
