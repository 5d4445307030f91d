"""Puts the fake engine's parts behind a gRPC server with the real one's transport options."""

import asyncio
import inspect
from collections.abc import Callable
from contextlib import AsyncExitStack
from typing import Any, TypeAlias

import grpc
import zmq
from google.protobuf.message_factory import GetMessageClass
from prometheus_client import start_http_server

from sidecar.fake_engine.blocks import KvStream
from sidecar.fake_engine.control import Control, Follower
from sidecar.fake_engine.faults import Fault
from sidecar.fake_engine.inference import RECORD_LENGTH, Inference, RecordedCall
from sidecar.fake_engine.options import EngineOptions
from sidecar.fake_engine.scheduler import Scheduler
from sidecar.fake_engine.scripted import ScriptedSource
from sidecar.fake_engine.spec import TokenSource
from sidecar.openengine.v1 import generation_pb2, openengine_pb2

Handler: TypeAlias = "grpc.RpcMethodHandler[Any, Any]"
Handlers = dict[str, Handler]

_SERVER_OPTIONS = [
    ("grpc.max_receive_message_length", 64 << 20),
    # Above the real 64 MiB, so that the `oversized` fault reaches the client.
    ("grpc.max_send_message_length", 66 << 20),
    ("grpc.keepalive_time_ms", 30000),
    ("grpc.keepalive_timeout_ms", 10000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 10000),
    ("grpc.so_reuseport", 0),
]


def _load_source(options: EngineOptions) -> TokenSource:
    if options.source == "scripted":
        return ScriptedSource(options.scripted_vocab_size)
    from sidecar.fake_engine.cpu import CpuSource  # torch is optional and slow to import

    return CpuSource(options.model)


def _on_event_loop(method: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """grpc.aio would run a plain function in a thread."""

    async def call(request: Any, context: Any) -> Any:
        reply = method(request, context)
        return await reply if inspect.isawaitable(reply) else reply

    return call


def _control_service(servicer: object) -> dict[str, Handlers]:
    handlers: Handlers = {
        method.name: grpc.unary_unary_rpc_method_handler(
            _on_event_loop(getattr(servicer, method.name)),
            GetMessageClass(method.input_type).FromString,
            GetMessageClass(method.output_type).SerializeToString,
        )
        for method in openengine_pb2.DESCRIPTOR.services_by_name["Control"].methods
        if hasattr(servicer, method.name)
    }
    return {"openengine.v1.Control": handlers}


def _grpc_server(services: dict[str, Handlers]) -> grpc.aio.Server:
    server = grpc.aio.server(options=_SERVER_OPTIONS)
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler(*item) for item in services.items()]
    )
    return server


class FakeEngine:
    """`async with FakeEngine(options) as engine` serves at `engine.address`."""

    def __init__(self, options: EngineOptions | None = None) -> None:
        self.options = options or EngineOptions()
        self.address = ""
        self.scheduler = Scheduler(self.options, _load_source(self.options))
        self.inference = Inference(self.scheduler)
        self.control = Control(self.scheduler, self.inference)
        self._tasks: list[asyncio.Task[None]] = []
        self._side_ports = AsyncExitStack()

    @property
    def requests(self) -> list[RecordedCall]:
        """The latest Generate calls, oldest first."""
        return list(self.inference.record)

    @property
    def aborts(self) -> list[str]:
        return list(self.control.aborts)

    @property
    def open_requests(self) -> int:
        return self.inference.open_requests

    def inject(self, fault: Fault) -> None:
        if fault.kind == "health_status":
            self.control.health_faults.extend([fault] * min(fault.times, RECORD_LENGTH))
        else:
            self.inference.faults.append(fault)

    async def __aenter__(self) -> "FakeEngine":
        options = self.options
        await self._open_side_ports()
        self._server = _grpc_server(self._services())
        if options.unix_socket:
            self.address = f"unix:{options.unix_socket}"
            self._server.add_insecure_port(self.address)
        else:
            host = f"[{options.host}]" if ":" in options.host else options.host
            self.address = f"{host}:{self._server.add_insecure_port(f'{host}:{options.port}')}"
        await self.scheduler.transceiver.start()
        await self._server.start()
        loops = (self.scheduler.run(), self.inference.watch_for_stalled_consumers())
        self._tasks += [asyncio.create_task(loop) for loop in loops]
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()

    async def stop(self, grace_secs: float = 0) -> None:
        await self._server.stop(grace_secs)
        self.control.close()
        self.scheduler.transceiver.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._side_ports.aclose()

    async def _open_side_ports(self) -> None:
        options = self.options
        streams = self.scheduler.kv_streams
        if options.kv_events_endpoint:
            context = zmq.Context()
            self._side_ports.callback(context.destroy, linger=0)
            streams += [KvStream(context, options, rank) for rank in range(options.dp_size)]
            self._tasks.append(asyncio.create_task(self._answer_replay_requests()))
        if options.follower_port:
            follower = Follower(options, self.scheduler.instance_id, streams)
            server = _grpc_server(_control_service(follower))
            server.add_insecure_port(f"127.0.0.1:{options.follower_port}")
            await server.start()
            self._side_ports.push_async_callback(server.stop, 0)
        if options.metrics_port:
            registry = self.scheduler.statistics.registry
            http, _ = start_http_server(options.metrics_port, "127.0.0.1", registry)
            self._side_ports.callback(http.server_close)
            self._side_ports.callback(http.shutdown)

    async def _answer_replay_requests(self) -> None:
        while True:
            # An idle real publisher looks for one request this often.
            await asyncio.sleep(0.1)
            for stream in self.scheduler.kv_streams:
                stream.answer_replay_request()

    def _services(self) -> dict[str, Handlers]:
        if self.options.pose == "stub":
            return {}
        if self.options.pose == "smg":
            reply: Handler = grpc.unary_unary_rpc_method_handler(_on_event_loop(lambda *_: b""))
            return {"trtllm.TrtllmService": {"HealthCheck": reply}}
        generate: Handler = grpc.unary_stream_rpc_method_handler(
            self.inference.generate, generation_pb2.GenerateRequest.FromString
        )
        return {"openengine.v1.Inference": {"Generate": generate}, **_control_service(self.control)}
