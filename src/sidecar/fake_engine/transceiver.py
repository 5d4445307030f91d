"""Holds a prefill's blocks until a decode engine claims them, or the transfer timeout passes.

A claim is one line on a TCP connection to the prefill process, and so is its answer.
"""

import asyncio
from collections import Counter
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass

from sidecar.fake_engine import sessions
from sidecar.fake_engine.options import EngineOptions
from sidecar.fake_engine.spec import Sample, Spec
from sidecar.openengine.v1 import kv_pb2


class TransferFailed(Exception):
    pass


@dataclass
class _Held:
    digest: str
    free_blocks: Callable[[], None]
    expiry: asyncio.TimerHandle
    used: bool = False


class Transceiver:
    def __init__(self, options: EngineOptions) -> None:
        self.held: dict[str, _Held] = {}
        self.counts = Counter(issued=0, sent=0, expired=0, bad_claims=0)
        self._options = options
        self._broken = False
        self._timeout = options.kv_transfer_timeout_ms / 1000

    def note_cancellation(self, spec: Spec) -> None:
        self._broken |= self._options.transfers_fail_after_cancel and spec.session is not None

    async def start(self) -> None:
        self._server = await asyncio.start_server(self._answer_claim, "127.0.0.1", 0)

    def close(self) -> None:
        self._server.close()
        for held in self.held.values():
            held.expiry.cancel()

    def hold(
        self, spec: Spec, rank: int, first: Sample, free_blocks: Callable[[], None]
    ) -> kv_pb2.KvSessionRef:
        self.counts["issued"] += 1
        port = self._server.sockets[0].getsockname()[1]
        session = sessions.new_session(self._options, self.counts["issued"], port, rank, first)
        name = session.session_id
        expiry = asyncio.get_running_loop().call_later(self._timeout, self._free, name, "expired")
        self.held[name] = _Held(sessions.content_digest(spec, self._options), free_blocks, expiry)
        return session

    async def claim(self, session: kv_pb2.KvSessionRef, spec: Spec) -> Sample:
        """Fetch a session's blocks. Returns the prefill's first token."""
        try:
            first = sessions.first_sample(session, spec)
            answer = await asyncio.wait_for(self._ask(session, spec), self._timeout)
        except (OSError, ValueError, LookupError, OverflowError, asyncio.TimeoutError) as error:
            answer = f"{type(error).__name__} {error}"
        if answer != "sent":
            self.counts["bad_claims"] += 1
            raise TransferFailed(f"KV cache transfer failed: {answer}")
        return first

    async def _ask(self, session: kv_pb2.KvSessionRef, spec: Spec) -> str:
        if self._broken:
            return "a cancelled request has left the transceiver in a bad state"
        reader, writer = await asyncio.open_connection("127.0.0.1", sessions.prefill_port(session))
        with closing(writer):
            digest = sessions.content_digest(spec, self._options)
            writer.write(f"{session.session_id} {digest}\n".encode())
            return (await reader.readline()).decode().strip()

    async def _answer_claim(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        with closing(writer), suppress(OSError, ValueError):
            name, digest = (await reader.readline()).decode().split()
            held = self.held.get(name)
            if held is None or held.used:
                writer.write(b"the session is unknown, used or expired\n")
            elif held.digest != digest:
                writer.write(b"the prompt, salt or media differ from the prefill's\n")
            else:
                held.used = True
                try:
                    # A send that is cancelled is never reported as done: only the timeout helps.
                    await asyncio.wait_for(reader.read(), self._options.transfer_ms / 1000)
                except asyncio.TimeoutError:
                    self._free(name, "sent")
                    writer.write(b"sent\n")

    def _free(self, name: str, outcome: str) -> None:
        if held := self.held.pop(name, None):
            self.counts[outcome] += 1
            held.expiry.cancel()
            held.free_blocks()
