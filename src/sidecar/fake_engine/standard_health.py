"""`grpc.health.v1`, which TensorRT-LLM 1.4 serves. Wrapper types stand in for its two messages,
so that the fake engine needs no further package."""

import asyncio
from typing import Any

import grpc
from google.protobuf.wrappers_pb2 import Int32Value, StringValue

from sidecar.fake_engine.scheduler import Scheduler

_SERVING = 1
_NOT_SERVING = 2
_SERVICE_UNKNOWN = 3


class StandardHealth:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._closing = asyncio.Event()

    def handlers(self) -> dict[str, "grpc.RpcMethodHandler[Any, Any]"]:
        # The wrapper types have the same wire form as the request and the response.
        coding = (StringValue.FromString, Int32Value.SerializeToString)
        return {
            "Check": grpc.unary_unary_rpc_method_handler(self._check, *coding),
            "Watch": grpc.unary_stream_rpc_method_handler(self._watch, *coding),
        }

    def close(self) -> None:
        self._closing.set()

    def _status(self, service: str) -> int:
        if service == "liveness":
            return _SERVING
        if service not in ("", "inference"):
            return _SERVICE_UNKNOWN
        return _SERVING if self._scheduler.ready and not self._closing.is_set() else _NOT_SERVING

    async def _check(self, request: StringValue, context: Any) -> Int32Value:
        if (status := self._status(request.value)) == _SERVICE_UNKNOWN:
            await context.abort(grpc.StatusCode.NOT_FOUND, "unknown service")
        return Int32Value(value=status)

    async def _watch(self, request: StringValue, context: Any) -> None:
        reported = None
        closing = asyncio.ensure_future(self._closing.wait())
        try:
            while True:
                if (status := self._status(request.value)) != reported:
                    await context.write(Int32Value(value=status))
                    reported = status
                elif closing.done():
                    return
                await asyncio.wait([closing], timeout=1)
        finally:
            closing.cancel()
