"""One rank's way into Dynamo's KvEventPublisher.

Only that publisher's ZMQ input can carry a clear, and it decodes off the event loop. So batches
go to it through a private loopback socket.
"""

import asyncio
from itertools import count

import zmq
from dynamo.llm import KvEventPublisher
from dynamo.runtime import Endpoint

_RETRY_SECS = 0.01


class RouterSink:
    def __init__(
        self,
        context: "zmq.Context[zmq.Socket[bytes]]",
        endpoint: Endpoint,
        rank: int,
        block_size: int,
        *,
        worker_id: int | None,
    ) -> None:
        self._socket = context.socket(zmq.XPUB)
        # A full queue must hold us up, since a batch dropped here would go unnoticed.
        self._socket.setsockopt(zmq.XPUB_NODROP, 1)
        self._socket.linger = 0
        self._socket.bind("tcp://127.0.0.1:*")
        self._publisher = KvEventPublisher(
            endpoint,
            worker_id=worker_id,
            kv_block_size=block_size,
            dp_rank=rank,
            # It gives a new frontend the cache's contents.
            enable_local_indexer=True,
            zmq_endpoint=self._socket.getsockopt_string(zmq.LAST_ENDPOINT),
            zmq_topic="",
        )
        self._subscribed = False
        self._numbers = count()

    async def send(self, payload: bytes) -> None:
        while not self._subscribed:
            self._subscribed = bool(self._socket.poll(0))
            await asyncio.sleep(_RETRY_SECS)
        frames = [b"", next(self._numbers).to_bytes(8, "big"), payload]
        while True:
            try:
                self._socket.send_multipart(frames, zmq.NOBLOCK)
            except zmq.Again:
                await asyncio.sleep(_RETRY_SECS)
            else:
                return

    def close(self) -> None:
        self._publisher.shutdown()
        self._socket.close()
