"""The outlet for a caller that passes no sender, as Dynamo's canary does."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Coroutine
from typing import Any

from sidecar.translate.stream import Chunk


class YieldingOutlet:
    def __init__(self) -> None:
        self.on_broken: Callable[[Exception], None] = lambda _: None
        self._backlog: asyncio.Queue[Chunk | Callable[[], None] | None] = asyncio.Queue()

    def put(self, chunk: Chunk) -> int:
        self._backlog.put_nowait(chunk)
        return self._backlog.qsize()

    def after_backlog(self, callback: Callable[[], None]) -> None:
        self._backlog.put_nowait(callback)

    async def chunks_of(self, answering: Coroutine[Any, Any, None]) -> AsyncGenerator[Chunk, None]:
        """Run `answering`, yield what it puts here, and raise what it raises."""
        task = asyncio.create_task(answering)
        task.add_done_callback(lambda _: self._backlog.put_nowait(None))
        try:
            while (item := await self._backlog.get()) is not None:
                if isinstance(item, dict):
                    yield item
                else:
                    item()
            await task
        finally:
            task.cancel()
