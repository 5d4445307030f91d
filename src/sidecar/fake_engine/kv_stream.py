"""One rank's KV event publisher and replay socket, with the losses that a test may order."""

import time
from collections import deque
from typing import Any

import msgspec
import zmq

from sidecar.fake_engine.options import EngineOptions

HIGH_WATER_MARK = 100_000
_END_OF_REPLAY = [b"", b"", b"\xff" * 8, b""]


def rank_endpoint(base: str, rank: int) -> str:
    if base.startswith("tcp://"):
        host, _, port = base.rpartition(":")
        return f"{host}:{int(port) + rank}"
    return f"{base}_dp{rank}" if base and rank else base


class KvStream:
    def __init__(self, context: "zmq.Context[Any]", options: EngineOptions, rank: int) -> None:
        self.rank = rank
        self.batches = 0
        self.endpoint = rank_endpoint(options.kv_events_endpoint, rank)
        self.replay_endpoint = rank_endpoint(options.kv_replay_endpoint, rank)
        # Each counts down the next batches: lost on the way, never retained, or unreadable.
        self.lose = self.forget = self.garble = 0
        # Bytes to add to the next batch.
        self.padding = 0
        self._context = context
        self._topic = options.kv_topic.encode()
        self._retained: deque[tuple[int, bytes]] = deque(maxlen=options.kv_buffer_steps)
        # An XPUB is a PUB that also tells of its subscribers, which tests wait for.
        self._live = self._bind(zmq.XPUB, self.endpoint, HIGH_WATER_MARK)
        self._subscribers = 0
        # The real one keeps ZMQ's default limit here, so a slow reader loses part of a reply.
        self._replay = self._bind(zmq.ROUTER, self.replay_endpoint, 1000)

    @property
    def subscribers(self) -> int:
        while self._live and self._live.poll(0):
            self._subscribers += 1 if self._live.recv()[0] else -1
        return self._subscribers

    def publish(self, events: list[dict[str, Any]]) -> None:
        number = self.batches
        self.batches = self.batches + 1
        payload = msgspec.msgpack.encode([time.time(), events, self.rank])
        if self.padding:
            payload = msgspec.msgpack.encode([time.time(), events, self.rank, bytes(self.padding)])
            self.padding = 0
        if self.garble:
            self.garble = self.garble - 1
            payload = payload[:-3]
        if self.forget:
            self.forget -= 1
            return
        self._retained.append((number, payload))
        if self.lose:
            self.lose -= 1
        else:
            self.send([self._topic, number.to_bytes(8, "big"), payload])

    def send(self, frames: list[bytes]) -> None:
        if self._live:
            self._live.send_multipart(frames)

    def answer_replay_request(self) -> None:
        if not (self._replay and self._replay.poll(0)):
            return
        if len(frames := self._replay.recv_multipart()) != 3:
            return
        reader = frames[0]
        start = int.from_bytes(frames[2], "big")
        for number, payload in self._retained:
            if number >= start:
                reply = [reader, b"", self._topic, number.to_bytes(8, "big"), payload]
                self._replay.send_multipart(reply)
        self._replay.send_multipart([reader, *_END_OF_REPLAY])

    def set_connected(self, connected: bool) -> None:
        if self._live and not connected:
            self._live.close(linger=0)
            self._live = None
            self._subscribers = 0
        elif connected and not self._live:
            self._live = self._bind(zmq.XPUB, self.endpoint, HIGH_WATER_MARK)

    def _bind(self, kind: int, endpoint: str, limit: int) -> "zmq.Socket[bytes] | None":
        if not endpoint:
            return None
        socket: zmq.Socket[bytes] = self._context.socket(kind)
        socket.sndhwm = limit
        socket.ipv6 = "[" in endpoint
        if kind == zmq.XPUB:
            socket.setsockopt(zmq.XPUB_VERBOSER, 1)
        try:
            socket.bind(endpoint)
        except zmq.ZMQError as error:
            socket.close()
            raise OSError(f"cannot publish KV events: {error}") from None
        return socket
