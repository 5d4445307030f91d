"""The request handler in this process, called as Dynamo calls it, with a fake engine behind it."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from unittest.mock import AsyncMock

from dynamo.runtime import Context

from sidecar.fake_engine import EngineOptions, FakeEngine
from sidecar.openengine.control import Control
from sidecar.openengine.handshake import handshake
from sidecar.openengine.pool import Pool
from sidecar.worker.config import parse_config
from sidecar.worker.engine_settings import effective_settings
from sidecar.worker.membership.suspects import Suspects
from sidecar.worker.memory import MemoryBudget
from sidecar.worker.metrics import Metrics
from sidecar.worker.requests.handler import AggregatedRole, Handler
from sidecar.worker.requests.legs import DecodeRole, PrefillRole
from sidecar.worker.requests.open_requests import OpenRequests
from sidecar.worker.requests.passing import Passing
from sidecar.worker.requests.quarantine import Quarantine
from sidecar.worker.requests.recovery import Recovery
from tests.support.command_lines import chosen_transport
from tests.support.waiting import eventually


class Sender(list):
    """Takes the place of Dynamo's, which Python cannot construct, and keeps the chunks."""

    ending = None

    def send(self, chunk):
        self.append(chunk)

    def close(self):
        self.ending = self.ending or "closed"

    def close_with_error(self, message):
        self.ending = self.ending or message


@dataclass
class Worker:
    engine: FakeEngine
    handler: Handler
    pool: Pool
    requests: OpenRequests
    metrics: Metrics

    @property
    def handoffs(self):
        """The counts that are not zero."""
        value = self.metrics.registry.get_sample_value
        counts = {o: value("sidecar_handoffs_total", {"outcome": o}) for o in self.metrics.handoffs}
        return {outcome: count for outcome, count in counts.items() if count}

    @property
    def outcomes(self):
        value = self.metrics.registry.get_sample_value
        counts = {o: value("sidecar_requests_total", {"outcome": o}) for o in self.metrics.requests}
        return {outcome: count for outcome, count in counts.items() if count}

    def ask(self, context=None, sender=None, **fields):
        """A task that gives the chunks."""
        sender = Sender() if sender is None else sender

        async def chunks():
            request = {"token_ids": [10], "stop_conditions": {"max_tokens": 3}, **fields}
            yielded = [
                c async for c in self.handler.generate(request, context or Context(), sender)
            ]
            assert (yielded, bool(sender.ending)) == ([], True)
            return sender

        return asyncio.create_task(chunks())

    async def assert_nothing_left(self):
        await eventually(lambda: not self.engine.open_requests and self.requests.is_idle)
        assert self.pool.loads == [0]

        def ours():
            files = [task.get_coro().cr_code.co_filename for task in asyncio.all_tasks()]
            return [name for name in files if "/sidecar/" in name and "fake_engine" not in name]

        await eventually(lambda: not ours(), "the sidecar's tasks to end")


def handler_for(settings, pool, control):
    """It has no peer, and a prefill's sees no decode worker."""
    requests = OpenRequests(
        pool, control, Metrics(), SimpleNamespace(prompts=None, budget=MemoryBudget())
    )
    requests.settings = settings
    no_decodes = SimpleNamespace(listed=SimpleNamespace(knows_all=True), cards=[])
    roles = {
        "agg": AggregatedRole(requests),
        "prefill": PrefillRole(requests, no_decodes),
        "decode": DecodeRole(requests),
    }
    role = roles[settings.config.disaggregation_mode]
    nobody = SimpleNamespace(instances=[], worker_id=1)
    quarantine = Quarantine(Suspects(nobody, nobody, {}), requests, role.checks, 3600)
    passing = Passing(SimpleNamespace(allowed=AsyncMock(return_value={})), quarantine.suspects)
    return Handler(role, Recovery(1, requests, role.checks, passing, quarantine))


@asynccontextmanager
async def running_worker(*flags, **options):
    async with FakeEngine(EngineOptions(**options)) as engine:
        arguments = [f"--grpc-endpoint={engine.address}", "--model-path=toy", *flags]
        config = parse_config(arguments, chosen_transport())
        address = config.grpc_endpoint
        control, pool = Control(address, 5), Pool.to(address, config.grpc_transport, 1, 5)
        settings = effective_settings(config, await handshake(control, "toy", 5))
        handler = handler_for(settings, pool, control)
        try:
            yield Worker(engine, handler, pool, handler.requests, handler.requests.metrics)
        finally:
            handler.egress.close()
            await pool.close()
            await eventually(lambda: handler.requests.is_idle)
            await control.close()
