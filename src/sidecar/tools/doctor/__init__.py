"""Checks a live engine, in order, and stops where a failure makes the rest pointless."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from typing import TypeVar

from google.protobuf.message import DecodeError

from sidecar.common import Role, SidecarError
from sidecar.common.network import Address
from sidecar.dynamo_io.offers import version_warning
from sidecar.openengine.control import ControlError
from sidecar.openengine.handshake import EngineNotReady
from sidecar.tools import CheckWarning, Finding
from sidecar.tools.doctor import basics, conformance, handoffs, kv_sources
from sidecar.tools.doctor.client import EngineClient
from sidecar.tools.doctor.handoffs import Pair
from sidecar.worker.config import Config
from sidecar.worker.translate.errors import Culprit, RequestError

Subject = TypeVar("Subject", EngineClient, Pair)
_READ_THE_LOG = "read the engine's log, and run this again"
_CONTACT = (basics.reachability, basics.schema, basics.health, basics.limits)


async def _outcome(check: Awaitable[str | None], timeout_secs: float) -> str | SidecarError | None:
    try:
        return await asyncio.wait_for(check, timeout_secs)
    except asyncio.TimeoutError:
        remedy = "if the engine is busy or warming up, raise --timeout-secs; else restart it"
        return SidecarError(f"no result in {timeout_secs:g} s", remedy)
    except RequestError as error:
        return _explain(error)
    except (ControlError, EngineNotReady, DecodeError) as error:
        return SidecarError(error, _READ_THE_LOG)
    except SidecarError as error:
        return error


def _explain(error: RequestError) -> SidecarError:
    """The error's own remedy is for a client, unless it is a setting's fault."""
    known = error.known
    if known and known.culprit is Culprit.CLIENT and "speculative decoding" in known.text:
        cause = f"this engine refuses such requests: {error.cause}"
        return CheckWarning(cause, f"clients must {error.remedy}")
    if known and known.culprit is Culprit.OPERATOR:
        return error
    return SidecarError(error.cause if known else error, _READ_THE_LOG)


@dataclass
class DoctorRun:
    timeout_secs: float
    with_conformance: bool
    on_row: Callable[[Finding], None]
    rows: list[Finding] = field(default_factory=list)

    async def run(self, config: Config, decode: Address | None) -> None:
        configs = {"engine": config}
        if decode:
            # Flags that name KV sockets can only mean the first engine.
            own = replace(config, kv_events_endpoint=None, kv_events_replay_endpoint=None)
            configs = {
                "prefill": replace(config, disaggregation_mode=Role.PREFILL),
                "decode": replace(own, disaggregation_mode=Role.DECODE, grpc_endpoint=decode),
            }
        engines = {name: EngineClient(own, self.timeout_secs) for name, own in configs.items()}
        try:
            usable = [await self._check_engine(*named) for named in engines.items()]
            if decode and all(usable):
                # A decode leg that is cancelled before its transfer ends leaves blocks held.
                limit = self.timeout_secs + config.kv_transfer_timeout_secs
                await self._check_pair(Pair(engines["prefill"], engines["decode"], limit))
        finally:
            for engine in engines.values():
                await engine.close()
        if warning := version_warning():
            self._note(Finding("runtime", ["sidecar"], warning.cause, warning.remedy, "warn"))

    async def _passes(
        self,
        title: str,
        subject: Subject,
        check: Callable[[Subject], Awaitable[str | None]],
        name: str = "",
    ) -> bool:
        name = name or check.__name__.replace("_", " ")
        outcome = await _outcome(check(subject), subject.timeout_secs)
        subject.cancel_calls()
        if outcome:
            self._note(Finding.of(name, title, outcome))
        return isinstance(outcome, str | CheckWarning | None)

    def _note(self, row: Finding) -> None:
        self.rows.append(row)
        self.on_row(row)

    async def _check_engine(self, title: str, engine: EngineClient) -> bool:
        """Returns whether the engine makes tokens."""
        for essential in (*_CONTACT, basics.capabilities, basics.generation):
            if not await self._passes(title, engine, essential):
                return False
        await self._passes(title, engine, basics.engine_config)
        if engine.only_prefills:
            return True
        for check in (basics.answers, basics.logprobs, basics.cancellation, basics.load):
            await self._passes(title, engine, check)
        for name, of_source in kv_sources.checks_of(engine).items():
            await self._passes(title, engine, of_source, name)
        for behaviour in conformance.CHECKS if self.with_conformance else ():
            await self._passes(title, engine, behaviour)
        return True

    async def _check_pair(self, pair: Pair) -> None:
        further = handoffs.CONFORMANCE_CHECKS if self.with_conformance else ()
        for check in (*handoffs.CHECKS, *further):
            # Each further one could leave more blocks held.
            if not await self._passes("pair", pair, check):
                return
