"""Peers that misbehave on the wire: a rough proxy, and an HTTP/2 server that follows a script."""

import asyncio
import random
import struct
from contextlib import asynccontextmanager, suppress

import h2.config
import h2.connection
import h2.events

GRPC_HEADERS = [(":status", "200"), ("content-type", "application/grpc")]


def prefixed(message):
    return struct.pack(">BI", 0, len(message)) + message


def frame(kind, flags, stream_id, payload=b""):
    return len(payload).to_bytes(3, "big") + struct.pack(">BBI", kind, flags, stream_id) + payload


@asynccontextmanager
async def listening(serve):
    """Gives the address. What `serve` raises fails the test, unless the client has just left."""
    tasks = []

    async def attend(reader, writer):
        try:
            with suppress(ConnectionError):
                await serve(reader, writer)
        finally:
            writer.close()

    server = await asyncio.start_server(
        lambda *ends: tasks.append(asyncio.create_task(attend(*ends))), "127.0.0.1", 0
    )
    try:
        yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
    finally:
        server.close()
        for task in tasks:
            task.cancel()
        for result in await asyncio.gather(*tasks, return_exceptions=True):
            if isinstance(result, Exception):
                raise result


def rough_proxy(address, cut_after=None):
    """Splits and delays the bytes both ways. It may cut each connection after so many come back."""
    rng, (host, port) = random.Random(1), address.split(":")

    async def pump(reader, writer, left):
        with suppress(ConnectionError):
            while left != 0 and (data := await reader.read(rng.choice([1, 2, 7, 50, 3000, 70000]))):
                writer.write(data[:left])
                left = left and max(0, left - len(data))
                await writer.drain()
                await asyncio.sleep(0.002 if rng.random() < 0.02 else 0)

    async def serve(reader, writer):
        from_server, to_server = await asyncio.open_connection(host, port)
        ways = pump(reader, to_server, None), pump(from_server, writer, cut_after)
        tasks = [asyncio.create_task(way) for way in ways]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            to_server.close()
            for task in tasks:
                task.cancel()

    return listening(serve)


class ScriptedPeer:
    """One connection of a server on the h2 library, which raises at any fault of the client."""

    def __init__(self, writer, settings):
        self.h2 = h2.connection.H2Connection(h2.config.H2Configuration(client_side=False))
        self.bodies, self.events, self._writer = {}, [], writer
        self.h2.initiate_connection()
        self.h2.update_settings(settings)
        self.write()

    def write(self, raw=b""):
        self._writer.write(self.h2.data_to_send() + raw)

    def reply(self, stream_id, *messages):
        self.h2.send_headers(stream_id, GRPC_HEADERS)
        for message in messages:
            self.h2.send_data(stream_id, prefixed(message))

    def finish(self, stream_id):
        self.h2.send_headers(stream_id, [("grpc-status", "0")], end_stream=True)

    def heard(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    def receive(self, data, on_request):
        for event in self.h2.receive_data(data):
            self.events.append(event)
            if isinstance(event, h2.events.DataReceived):
                self.bodies[event.stream_id] = self.bodies.get(event.stream_id, b"") + event.data
                self.h2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
            elif isinstance(event, h2.events.StreamEnded):
                on_request(self, event.stream_id)
        self.write()


@asynccontextmanager
async def scripted_server(on_request, settings=None):
    """Gives the address, and a list of the connections so far."""
    peers = []

    async def serve(reader, writer):
        peers.append(peer := ScriptedPeer(writer, settings or {}))
        while data := await reader.read(65536):
            peer.receive(data, on_request)

    async with listening(serve) as address:
        yield address, peers
