"""Channels and Generate calls on grpc.aio."""

import asyncio
import re
from collections.abc import Callable

import grpc

from sidecar.common.network import Address
from sidecar.common.tasks import spawn
from sidecar.openengine import (
    GENERATE_PATH,
    MAX_MESSAGE_BYTES,
    MAX_METADATA_BYTES,
    PING_INTERVAL_SECS,
    PING_TIMEOUT_SECS,
    REFUSED,
    Listener,
    Metadata,
)

# Only the text of its status tells that the server has reset a stream with REFUSED_STREAM, which
# HTTP/2 allows only for a call that the server has not acted on. Releases wrap it differently.
_REFUSED_STREAM = re.compile(
    r"(Stream removed \()?(RST_STREAM \()?Received RST_STREAM with error code 7\)*"
)


def open_channel(
    address: Address, connect_timeout_secs: float, ping_timeout_secs: float = PING_TIMEOUT_SECS
) -> grpc.aio.Channel:
    ping_timeout_ms = min(int(ping_timeout_secs * 1000), 2**30)
    options = [
        # Otherwise channels with equal options share one TCP connection.
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.enable_http_proxy", 0),
        ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
        ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
        ("grpc.max_metadata_size", MAX_METADATA_BYTES),
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 1000),
        # Despite its name, this is how long one attempt may take.
        ("grpc.min_reconnect_backoff_ms", min(max(int(connect_timeout_secs * 1000), 100), 2**30)),
        ("grpc.dns_min_time_between_resolutions_ms", 1000),
        ("grpc.service_config_disable_resolution", 1),
        ("grpc.keepalive_time_ms", PING_INTERVAL_SECS * 1000),
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.max_pings_without_data", 0),
        # Releases differ in which of these two they apply.
        ("grpc.keepalive_timeout_ms", ping_timeout_ms),
        ("grpc.http2.ping_timeout_ms", ping_timeout_ms),
    ]
    target = str(address) if address.socket_path else f"dns:///{address}"
    return grpc.aio.insecure_channel(target, options)


class _GrpcioCall:
    def __init__(
        self,
        call: "grpc.aio.UnaryStreamCall[bytes, bytes]",
        listener: Listener,
        on_close: Callable[["_GrpcioCall"], None],
    ) -> None:
        self._call = call
        self._on_close = on_close
        self._listener: Listener | None = listener
        self._flowing = asyncio.Event()
        self._flowing.set()
        self._reader = spawn(self._read())

    def pause(self) -> None:
        self._flowing.clear()

    def resume(self) -> None:
        self._flowing.set()

    def cancel(self) -> None:
        if self._listener is not None:
            self._close()
            self._call.cancel()
            self._reader.cancel()

    def _close(self) -> None:
        self._listener = None
        self._on_close(self)

    async def _read(self) -> None:
        code = "OK"
        details = ""
        try:
            while isinstance(payload := await self._call.read(), bytes) and self._listener:
                self._listener.on_messages([payload])
                if not self._flowing.is_set():
                    await self._flowing.wait()
        except grpc.aio.AioRpcError as error:
            code = error.code().name
            details = error.details() or ""
            if code == "UNAVAILABLE" and _REFUSED_STREAM.fullmatch(details):
                code = REFUSED
        except asyncio.CancelledError:
            code = "UNAVAILABLE"
            details = "the connection was closed"
        if listener := self._listener:
            self._close()
            listener.on_status(code, details)


class GrpcioConnection:
    def __init__(
        self, address: Address, connect_timeout_secs: float, ping_timeout_secs: float
    ) -> None:
        self._channel = open_channel(address, connect_timeout_secs, ping_timeout_secs)
        self._generate: grpc.aio.UnaryStreamMultiCallable[bytes, bytes]
        self._generate = self._channel.unary_stream(GENERATE_PATH)
        self._calls: set[_GrpcioCall] = set()

    @property
    def open_calls(self) -> int:
        return len(self._calls)

    @property
    def is_full(self) -> bool:
        # grpcio does not tell the server's limit.
        return False

    def generate(self, request: bytes, metadata: Metadata, listener: Listener) -> _GrpcioCall:
        started = self._generate(request, metadata=tuple(metadata))
        call = _GrpcioCall(started, listener, self._calls.discard)
        self._calls.add(call)
        return call

    async def connect(self) -> None:
        await self._channel.channel_ready()

    async def close(self) -> None:
        await self._channel.close()
