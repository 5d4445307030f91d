"""The engine's Control service, on a connection that carries no tokens."""

import asyncio
import logging
import re
import time
from collections.abc import Awaitable
from contextlib import suppress
from typing import TypeVar

import grpc
from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError, Message

from sidecar.common import REPLY_SECS, SidecarError, printable
from sidecar.common.network import Address
from sidecar.common.tasks import spawn
from sidecar.openengine.grpcio_transport import open_channel
from sidecar.openengine.v1 import kv_pb2, lifecycle_pb2, model_pb2, server_pb2

logger = logging.getLogger(__name__)

T = TypeVar("T")
M = TypeVar("M", bound=Message)
_TIMED_OUT = re.compile("timed out|timeout", re.IGNORECASE)
# Trying a second connection does no harm, so it need not wait for long.
_SECOND_TRY_AFTER_SECS = 1


class ControlError(SidecarError):
    def __init__(self, method: str, code: str, details: str, *, connected: bool = True) -> None:
        super().__init__(f"{method} gave {code}: {printable(details, 300)}")
        self.code = code
        # Something holds the port and says nothing, as opposed to a refused connection.
        self.is_silence = code == "DEADLINE_EXCEEDED" or bool(_TIMED_OUT.search(details))
        # Any other status, such as the CANCELLED with which a busy server sheds a call, shows
        # that a server is there.
        self.is_unavailable = code == "UNAVAILABLE" and not self.is_silence
        # Whether there was a connection, over which the status came.
        self.connected = connected


class Control:
    def __init__(self, address: Address, connect_timeout_secs: float) -> None:
        self.address = address
        self._connect_timeout_secs = connect_timeout_secs
        self._channel = open_channel(address, connect_timeout_secs)

    async def server_info(self, timeout: float) -> server_pb2.ServerInfo:
        request = server_pb2.GetServerInfoRequest()
        return await self._call("GetServerInfo", request, server_pb2.ServerInfo, timeout)

    async def model_info(self, model: str, timeout: float) -> model_pb2.ModelInfo:
        request = model_pb2.GetModelInfoRequest(model=model)
        return await self._call("GetModelInfo", request, model_pb2.ModelInfo, timeout)

    async def health(self, timeout: float) -> lifecycle_pb2.HealthResponse:
        request = lifecycle_pb2.HealthRequest()
        return await self._call("Health", request, lifecycle_pb2.HealthResponse, timeout)

    async def load(self, timeout: float) -> server_pb2.LoadInfo:
        request = server_pb2.GetLoadRequest(include_per_rank=True)
        return await self._call("GetLoad", request, server_pb2.LoadInfo, timeout)

    async def kv_event_sources(self, timeout: float) -> kv_pb2.GetKvEventSourcesResponse:
        request = kv_pb2.GetKvEventSourcesRequest()
        return await self._call(
            "GetKvEventSources", request, kv_pb2.GetKvEventSourcesResponse, timeout
        )

    async def abort(self, request_id: str, timeout: float) -> lifecycle_pb2.AbortResponse:
        request = lifecycle_pb2.AbortRequest(request_id=request_id)
        return await self._call("Abort", request, lifecycle_pb2.AbortResponse, timeout)

    async def speaks_smg(self, timeout: float) -> bool:
        """Whether this is the other protocol that `trtllm-serve --grpc` can serve."""
        try:
            await self._call("HealthCheck", Empty(), Empty, timeout, "trtllm.TrtllmService")
        except ControlError:
            return False
        return True

    async def replacing_if_silent(self, calls: Awaitable[T]) -> T:
        """Awaits `calls`, which use this connection. If it leaves a question unanswered that a new
        connection gets an answer to, that takes over, and all calls on the old one fail."""
        watch = spawn(self._replace_when_silent())
        try:
            return await calls
        finally:
            watch.cancel()

    async def _replace_when_silent(self) -> None:
        while True:
            await asyncio.sleep(_SECOND_TRY_AFTER_SECS)
            spare = Control(self.address, self._connect_timeout_secs)
            ours = spawn(self._answers(3 * REPLY_SECS))
            try:
                began = time.monotonic()
                if await spare._answers(REPLY_SECS / 2):
                    # Both reach one engine, so a slow one is about as slow on each.
                    patience = _SECOND_TRY_AFTER_SECS + time.monotonic() - began
                    if not (await asyncio.wait([ours], timeout=patience))[0]:
                        logger.warning("replacing a silent control connection to %s", self.address)
                        self._channel, spare._channel = spare._channel, self._channel
            finally:
                ours.cancel()
                await spare.close()

    async def _answers(self, timeout: float) -> bool:
        with suppress(ControlError):
            await self.server_info(timeout)
            return True
        return False

    async def close(self) -> None:
        await self._channel.close()

    async def _call(
        self,
        method: str,
        request: Message,
        reply_type: type[M],
        timeout: float,
        service: str = "openengine.v1.Control",
    ) -> M:
        send: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes]
        channel = self._channel
        send = channel.unary_unary(f"/{service}/{method}")
        call = send(request.SerializeToString(), timeout=timeout)
        # Awaiting the call itself could not tell a closed channel from our own cancellation.
        ended = asyncio.Event()
        call.add_done_callback(lambda _: ended.set())
        try:
            await ended.wait()
        except asyncio.CancelledError:
            call.cancel()
            raise
        if channel is not self._channel and await call.code() is not grpc.StatusCode.OK:
            raise ControlError(method, "CANCELLED", "its connection was replaced")
        try:
            return reply_type.FromString(await call)
        except grpc.aio.AioRpcError as error:
            connected = channel.get_state() is grpc.ChannelConnectivity.READY
            code = error.code().name
            raise ControlError(method, code, error.details() or "", connected=connected) from error
        except DecodeError as error:
            raise ControlError(method, "INTERNAL", "the reply cannot be decoded") from error
