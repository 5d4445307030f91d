"""The engine's Control service, on a connection that carries no tokens."""

import re
from typing import TypeVar

import grpc
from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError, Message

from sidecar.openengine.address import Address
from sidecar.openengine.grpcio_transport import open_channel
from sidecar.openengine.v1 import kv_pb2, lifecycle_pb2, model_pb2, server_pb2
from sidecar.text import printable

Reply = TypeVar("Reply", bound=Message)
_TIMED_OUT = re.compile("timed out|timeout", re.IGNORECASE)


class ControlError(Exception):
    def __init__(self, method: str, code: str, details: str) -> None:
        super().__init__(f"{method} gave {code}: {printable(details, 300)}")
        self.code = code
        # Something holds the port and says nothing, as opposed to a refused connection.
        self.is_silence = code == "DEADLINE_EXCEEDED" or bool(_TIMED_OUT.search(details))


class Control:
    def __init__(self, address: Address, connect_timeout_secs: float) -> None:
        self.address = address
        self._channel = open_channel(address, connect_timeout_secs)

    async def server_info(self, timeout: float) -> server_pb2.ServerInfo:
        request = server_pb2.GetServerInfoRequest()
        return await self._call("GetServerInfo", request, server_pb2.ServerInfo, timeout)

    async def model_info(self, model: str, timeout: float) -> model_pb2.ModelInfo:
        request = model_pb2.GetModelInfoRequest(model=model)
        return await self._call("GetModelInfo", request, model_pb2.ModelInfo, timeout)

    async def health(
        self, timeout: float, *, with_inference: bool = False
    ) -> lifecycle_pb2.HealthResponse:
        request = lifecycle_pb2.HealthRequest(include_inference_probe=with_inference)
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

    async def close(self) -> None:
        await self._channel.close()

    async def _call(
        self,
        method: str,
        request: Message,
        reply_type: type[Reply],
        timeout: float,
        service: str = "openengine.v1.Control",
    ) -> Reply:
        send: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes]
        send = self._channel.unary_unary(f"/{service}/{method}")
        try:
            return reply_type.FromString(await send(request.SerializeToString(), timeout=timeout))
        except grpc.aio.AioRpcError as error:
            raise ControlError(method, error.code().name, error.details() or "") from error
        except DecodeError as error:
            raise ControlError(method, "INTERNAL", "the reply cannot be decoded") from error
