"""Generate calls made straight on a pool."""

import asyncio
from contextlib import asynccontextmanager

from sidecar.openengine.pool import Pool
from sidecar.worker.config.values import grpc_endpoint


class Heard:
    def __init__(self, pool, request=b"request", metadata=()):
        self.messages = []
        self.ended = asyncio.get_running_loop().create_future()
        self.call = pool.generate(request, metadata, self)

    def on_messages(self, payloads):
        self.messages += payloads

    def on_status(self, code, details):
        self.details = details
        self.ended.set_result(code)

    @property
    def status(self):
        return asyncio.wait_for(asyncio.shield(self.ended), 60)

    async def outcome(self):
        return await self.status, self.messages


@asynccontextmanager
async def pool_to(address, transport, connections=1, connect_timeout_secs=30):
    pool = Pool.to(grpc_endpoint(address), transport, connections, connect_timeout_secs)
    try:
        yield pool
    finally:
        await pool.close()
