"""One Generate call, as a check sees it."""

import asyncio
import time

from sidecar.doctor.findings import expect
from sidecar.openengine.call import Metadata
from sidecar.openengine.pool import Pool
from sidecar.openengine.v1 import generation_pb2 as pb
from sidecar.translate.errors import RequestError, from_event, from_status
from sidecar.translate.stream import AnswerStream, Chunk


class Reply:
    def __init__(self, pool: Pool, payload: bytes, metadata: Metadata) -> None:
        self.payloads: list[bytes] = []
        self.code = self.details = ""
        self.first_event_ms = 0.0
        self._sent_at = time.monotonic()
        self._begun = asyncio.Event()
        self._ended = asyncio.Event()
        self.call = pool.generate(payload, metadata, self)

    def on_messages(self, payloads: list[bytes]) -> None:
        self.first_event_ms = self.first_event_ms or (time.monotonic() - self._sent_at) * 1000
        self.payloads += payloads
        self._begun.set()

    def on_status(self, code: str, details: str) -> None:
        self.code = code
        self.details = details
        self._begun.set()
        self._ended.set()

    async def begun(self) -> "Reply":
        await self._begun.wait()
        return self

    async def ended(self) -> "Reply":
        await self._ended.wait()
        return self

    async def served(self) -> "Reply":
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

    async def read_by(self, stream: AnswerStream) -> list[Chunk]:
        """Through the sidecar's own state machine, which raises RequestError at any fault."""
        await self.ended()
        chunks: list[Chunk] = []
        for payload in self.payloads:
            chunks += [] if stream.complete else stream.receive(payload)
        return chunks + stream.receive_status(self.code, self.details)
