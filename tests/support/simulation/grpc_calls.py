"""Stands in for grpc.aio's server and channel, so that the fake engine is reached in memory.

tests/simulation/test_grpc_contract.py holds it and the real library to the same behaviour.
"""

import asyncio
import inspect
import itertools
from collections import deque
from types import SimpleNamespace

import grpc
from grpc import StatusCode

from tests.support.simulation.clock import Process

# A write waits while this many messages are unread.
_WINDOW = 64


class Network:
    def __init__(self, monkeypatch):
        self.servers = {}
        self.channels = []
        self.ports = itertools.count(30000)
        monkeypatch.setattr(grpc.aio, "server", lambda options: Server(self))
        monkeypatch.setattr(grpc.aio, "insecure_channel", self._open_channel)

    def _open_channel(self, target, options):
        self.channels.append(Channel(self, target.removeprefix("dns:///")))
        return self.channels[-1]


class Server:
    def __init__(self, network):
        self.process = Process.current()
        self.round_trip_secs = 0.001
        # While this is clear, it is as if the process had been sent SIGSTOP.
        self.runs = asyncio.Event()
        self.runs.set()
        self.calls = {}
        self._network = network
        self._services = []

    def add_generic_rpc_handlers(self, services):
        self._services += services

    def add_insecure_port(self, address):
        host, _, port = address.rpartition(":")
        port = int(port) or next(self._network.ports)
        self._address = f"{host}:{port}"
        return port

    def handler_for(self, path):
        handlers = (service.service(SimpleNamespace(method=path)) for service in self._services)
        return next(filter(None, handlers), None)

    async def start(self):
        self._network.servers[self._address] = self
        self.process.closers.append(self._close)

    async def stop(self, grace_secs):
        self._close()

    def _close(self):
        if self._network.servers.get(self._address) is self:
            del self._network.servers[self._address]
        for call in list(self.calls):
            call.end(StatusCode.UNAVAILABLE, "Socket closed")


class Channel:
    def __init__(self, network, address):
        self.address = address
        # It then passes nothing, as behind a broken proxy.
        self.is_silent = False
        self.calls = {}
        self._network = network
        Process.current().closers.append(self._cancel_calls)

    @property
    def server(self):
        return self._network.servers.get(self.address)

    def unary_unary(self, path):
        return lambda request, **options: Call(self, path, request, **options)

    unary_stream = unary_unary

    def get_state(self):
        states = grpc.ChannelConnectivity
        return states.READY if self.server else states.TRANSIENT_FAILURE

    async def channel_ready(self):
        while not self.server:
            await asyncio.sleep(0.1)

    async def close(self):
        self._cancel_calls()

    def _cancel_calls(self):
        for call in list(self.calls):
            call.cancel()


class Call:
    """The client's side of a call. `_Context` is the server's."""

    def __init__(self, channel, path, request, timeout=None, metadata=()):
        loop = asyncio.get_running_loop()
        self._channel = channel
        self._server = server = channel.server
        self._unread = deque()
        self._changed = asyncio.Event()
        self._status = loop.create_future()
        self._handling = self._deadline = None
        self.add_done_callback = self._status.add_done_callback
        channel.calls[self] = None
        if timeout is not None:
            expired = StatusCode.DEADLINE_EXCEEDED, "Deadline Exceeded"
            self._deadline = loop.call_later(timeout, self.end, *expired)
        if not server:
            self.end(StatusCode.UNAVAILABLE, "failed to connect to all addresses")
        elif not channel.is_silent:
            server.calls[self] = None
            self._handling = server.process.start(self._handle(path, request, metadata))

    async def _handle(self, path, request, metadata):
        await asyncio.sleep(self._server.round_trip_secs)
        await self._server.runs.wait()
        context = _Context(self.write, metadata)
        if not (handler := self._server.handler_for(path)):
            context.status = StatusCode.UNIMPLEMENTED, "Method not found!"
        else:
            parsed = (handler.request_deserializer or bytes)(request)
            try:
                reply = (handler.unary_unary or handler.unary_stream)(parsed, context)
                reply = await reply if inspect.isawaitable(reply) else reply
                if handler.unary_unary:
                    await self.write((handler.response_serializer or bytes)(reply))
            except grpc.aio.AbortError:
                pass
        self._handling = None
        await self._server.runs.wait()
        self.end(*context.status)

    async def write(self, message):
        await self._server.runs.wait()
        while len(self._unread) >= _WINDOW or self._channel.is_silent:
            await self._change()
        self._unread.append(message)
        self._changed.set()

    def end(self, code, details):
        if self._status.done():
            return
        self._status.set_result((code, details))
        self._changed.set()
        del self._channel.calls[self]
        if self._server:
            self._server.calls.pop(self, None)
        for pending in filter(None, (self._handling, self._deadline)):
            pending.cancel()

    def cancel(self):
        self.end(StatusCode.CANCELLED, "Locally cancelled by application!")

    async def code(self):
        return (await self._status)[0]

    async def read(self):
        while not self._unread and not self._status.done():
            await self._change()
        if not self._unread:
            self._raise_for_status()
            return grpc.aio.EOF
        self._changed.set()
        return self._unread.popleft()

    def __await__(self):
        yield from self._status
        self._raise_for_status()
        return self._unread[0]

    async def _change(self):
        self._changed.clear()
        await self._changed.wait()

    def _raise_for_status(self):
        code, details = self._status.result()
        if code is not StatusCode.OK:
            raise grpc.aio.AioRpcError(code, grpc.aio.Metadata(), grpc.aio.Metadata(), details)


class _Context:
    def __init__(self, write, metadata):
        self.write = write
        self.invocation_metadata = lambda: metadata
        self.status = StatusCode.OK, ""

    def peer(self):
        return "memory"

    def set_code(self, code):
        self.status = code, self.status[1]

    def set_details(self, details):
        self.status = self.status[0], details

    async def abort(self, code, details):
        self.status = code, details
        raise grpc.aio.AbortError
