"""What a worker publishes on the event plane: KV events, its load and its forward passes."""

from typing import Any

from dynamo.llm import FpmDirectPublisher, KvEventPublisher, WorkerMetricsPublisher

from sidecar.dynamo_io.errors import bounded, typed_errors
from sidecar.dynamo_io.runtime import Endpoint


class KvPublisher:
    def __init__(self, endpoint: Endpoint, rank: int, block_size: int, leader: int | None) -> None:
        """`leader` is another worker to publish for."""
        with typed_errors():
            self._native = KvEventPublisher(
                endpoint.native,
                worker_id=leader,
                kv_block_size=block_size,
                dp_rank=rank,
                # It gives the cache's contents to a new frontend, or to one that missed an event.
                enable_local_indexer=True,
            )
        self.close = self._native.shutdown

    def publish(self, events: list[Any]) -> None:
        with typed_errors():
            self._native.publish_batch(events)


class LoadPublisher:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._native: WorkerMetricsPublisher | None = None

    async def publish(self, rank: int, used_blocks: int) -> None:
        if self._native is None:
            native = WorkerMetricsPublisher()
            await bounded(native.create_endpoint(self._endpoint.native))
            self._native = native
        with typed_errors():
            self._native.publish(rank, kv_used_blocks=used_blocks)


class StepPublisher:
    def __init__(self, endpoint: Endpoint, ranks: int) -> None:
        with typed_errors():
            self._native = FpmDirectPublisher(endpoint.native, str(endpoint.worker_id), ranks)
        self.close = self._native.shutdown

    def publish(self, rank: int, fields: dict[str, Any]) -> None:
        with typed_errors():
            self._native.publish(dp_rank=rank, **fields)
