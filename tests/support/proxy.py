"""A TCP proxy whose connections can be slow, lossy or silent: open, and passing nothing."""

import random
import socket
import threading
import time
from collections import Counter
from contextlib import suppress
from queue import SimpleQueue

from tests.support.ports import free_port

# Linux's least. To a program, a lost packet is this much delay, doubled each time it is lost again.
_RETRANSMIT_SECS = 0.2


class Proxy:
    def __init__(self, port):
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"
        # Whether new connections are silent from the start.
        self.partitioned = False
        self.round_trip_secs = 0.0
        # The share of packets that is lost.
        self.loss = 0.0
        self._random = random.Random(0)
        # Each is a flag, which is set while it passes bytes, and the two sockets.
        self.connections = []
        # The bytes that each has passed, by its flag.
        self.traffic = Counter()
        # Or a connection could be accepted before a change to all, and listed after it.
        self._listing = threading.Lock()
        self._upstream = ("127.0.0.1", port)
        self._listener = socket.create_server(("127.0.0.1", self.port))
        _start(self._accept)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        _close(self._listener)
        self.cut()

    def silence(self, which=slice(None)):
        for passing, *_ in self._listed()[which]:
            passing.clear()

    def cut(self):
        for passing, *ends in self._listed():
            _close(*ends)
            passing.set()

    def _listed(self):
        with self._listing:
            return list(self.connections)

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                try:
                    server = socket.create_connection(self._upstream)
                except OSError:
                    client.close()
                    continue
                for end in (client, server):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                passing = threading.Event()
                with self._listing:
                    if not self.partitioned:
                        passing.set()
                    self.connections.append(connection := (passing, client, server))
                for ends in ((client, server), (server, client)):
                    on_the_way = SimpleQueue()
                    _start(self._receive, ends[0], on_the_way)
                    _start(self._deliver, connection, *ends, on_the_way)

    def _receive(self, source, on_the_way):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                losses = 0
                while self._random.random() < self.loss:
                    losses += 1
                delay = self.round_trip_secs / 2 + _RETRANSMIT_SECS * (2**losses - 1)
                on_the_way.put((time.monotonic() + delay, data))
        on_the_way.put(None)

    def _deliver(self, connection, source, sink, on_the_way):
        passing = connection[0]
        with suppress(OSError):
            for due, data in iter(on_the_way.get, None):
                if (wait := due - time.monotonic()) > 0:
                    time.sleep(wait)
                passing.wait()
                sink.sendall(data)
                self.traffic[passing] += len(data)
        passing.wait()
        _close(source, sink)
        with suppress(ValueError):
            self.connections.remove(connection)


def _start(work, *arguments):
    threading.Thread(target=work, args=arguments, daemon=True).start()


def _close(*sockets):
    for end in sockets:
        with suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)
        end.close()
