"""The request handler in this process, called as Dynamo calls it, with a fake engine behind it."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import dataclass

from dynamo._core import Context

from sidecar.config.values import grpc_endpoint
from sidecar.fake_engine import EngineOptions, FakeEngine
from sidecar.openengine.control import Control
from sidecar.openengine.grpcio_transport import GrpcioConnection
from sidecar.openengine.handshake import meet_engine
from sidecar.openengine.pool import Pool
from sidecar.translate.request import Target
from sidecar.worker.engine_requests import EngineRequests
from sidecar.worker.handler import Handler
from tests.support.waiting import eventually


@dataclass
class Worker:
    engine: FakeEngine
    handler: Handler
    pool: Pool
    requests: EngineRequests

    def ask(self, context=None, **fields):
        """A task that gives the chunks."""

        async def chunks():
            request = {"token_ids": [10], "stop_conditions": {"max_tokens": 3}, **fields}
            return [chunk async for chunk in self.handler.generate(request, context or Context())]

        return asyncio.create_task(chunks())

    async def assert_nothing_left(self):
        await eventually(lambda: not self.engine.open_requests and not len(self.requests))
        assert self.pool.loads == [0]

        def ours():
            files = [task.get_coro().cr_code.co_filename for task in asyncio.all_tasks()]
            return [name for name in files if "/sidecar/" in name and "fake_engine" not in name]

        await eventually(lambda: not ours(), "the sidecar's tasks to end")


@asynccontextmanager
async def running_worker(**options):
    async with FakeEngine(EngineOptions(**options)) as engine:
        address = grpc_endpoint(engine.address)
        control, pool = Control(address, 5), Pool([GrpcioConnection(address, 5)])
        requests = EngineRequests(control)
        target = Target(await meet_engine(control, "toy", 5), engine.options.window)
        handler = Handler(target, pool, requests)
        try:
            yield Worker(engine, handler, pool, requests)
        finally:
            handler.close()
            await pool.close()
            await requests.finish_aborts()
            await control.close()
