"""One rank's KV blocks, and the sockets that publish and replay its events.

The pool is finite, with a prefix cache that evicts the least recently used.
"""

import hashlib
import struct
import time
from collections import OrderedDict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import msgspec
import zmq

from sidecar.fake_engine.options import EngineOptions

# How each cache manager writes a block's tokens before it hashes them.
_LAYOUTS = {"python": "<{}Q", "cpp": "<{}I", "unknown": ">{}I"}
HIGH_WATER_MARK = 100_000
_END_OF_REPLAY = [b"", b"", b"\xff" * 8, b""]


@dataclass
class Lease:
    salt: str
    shared: list[bytes]
    private: int
    reused_tokens: int


def _hash_of(key: bytes) -> int:
    return int.from_bytes(key[:8], "big", signed=True)


class BlockPool:
    def __init__(self, total: int, block_size: int, layout: str, *, journal: bool = False) -> None:
        self.total = total
        self.block_size = block_size
        self._pack = struct.Struct(_LAYOUTS[layout].format(block_size)).pack
        self._users: dict[bytes, int] = {}
        self._idle: OrderedDict[bytes, None] = OrderedDict()
        self._private = 0
        # The KV events since the last step, in their wire form.
        self.events: list[dict[str, Any]] = []
        self._journal = journal

    @property
    def used(self) -> int:
        return len(self._users) + self._private

    def acquire(self, prompt: Sequence[int], salt: str, new_tokens: int) -> Lease | None:
        """Reserve room for the whole request, or return None when it has to wait."""
        # The last prompt token is always computed, since its logits are needed.
        shared = list(takewhile(self._is_cached, self._keys(prompt[:-1], salt)))
        blocks = min(self.total, -(-(len(prompt) + new_tokens) // self.block_size))
        private = blocks - len(shared)
        if self.used + private + sum(key in self._idle for key in shared) > self.total:
            return None
        for key in shared:
            self._pin(key)
        self._private += private
        self.evict(self.used + len(self._idle) - self.total)
        return Lease(salt, shared, private, len(shared) * self.block_size)

    def store(self, lease: Lease, tokens: Sequence[int]) -> None:
        """File the full blocks of `tokens` in the prefix cache."""
        keys = list(self._keys(tokens, lease.salt))
        first = len(lease.shared)
        del keys[first + lease.private :]
        if self._journal:
            self._note_stored(keys, tokens)
        for key in keys[first:]:
            self._pin(key)
            lease.shared.append(key)
            lease.private -= 1
            self._private -= 1

    def release(self, lease: Lease) -> None:
        # Last block first, so that a child is always evicted before its parent.
        for key in reversed(lease.shared):
            self._users[key] -= 1
            if not self._users[key]:
                del self._users[key]
                self._idle[key] = None
        self._private -= lease.private
        lease.shared = []
        lease.private = 0

    def evict(self, count: int) -> None:
        keys = [self._idle.popitem(last=False)[0] for _ in range(min(count, len(self._idle)))]
        if keys and self._journal:
            hashes = [_hash_of(key) for key in keys]
            self.events.append({"type": "BlockRemoved", "block_hashes": hashes, "medium": "GPU"})

    def _note_stored(self, keys: list[bytes], tokens: Sequence[int]) -> None:
        known = len(list(takewhile(self._is_cached, keys)))
        if known < len(keys):
            stored = {
                "type": "BlockStored",
                "block_hashes": [_hash_of(key) for key in keys[known:]],
                "parent_block_hash": _hash_of(keys[known - 1]) if known else None,
                "token_ids": list(tokens[known * self.block_size : len(keys) * self.block_size]),
                "block_size": self.block_size,
                "lora_id": None,
                "medium": "GPU",
                "lora_name": None,
            }
            self.events.append(stored)

    def _is_cached(self, key: bytes) -> bool:
        return key in self._users or key in self._idle

    def _pin(self, key: bytes) -> None:
        self._idle.pop(key, None)
        self._users[key] = self._users.get(key, 0) + 1

    def _keys(self, tokens: Sequence[int], salt: str) -> Iterator[bytes]:
        # The reuse scope: a mask of its fields, of which the second is the salt, and then each.
        scope = bytes([0])
        if salt:
            number = int.from_bytes(hashlib.sha256(salt.encode()).digest()[:8], "little")
            scope = struct.pack("<BQ", 1 << 1, number)
        key = hashlib.sha256(scope).digest()
        for end in range(self.block_size, len(tokens) + 1, self.block_size):
            key = hashlib.sha256(key + self._pack(*tokens[end - self.block_size : end])).digest()
            yield key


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
