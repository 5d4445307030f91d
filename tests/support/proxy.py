"""A TCP proxy whose connections can go silent: they stay open, and pass nothing."""

import socket
import threading
from contextlib import suppress

from tests.support.ports import free_port


class Proxy:
    def __init__(self, port):
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"
        # Whether new connections are silent from the start.
        self.partitioned = False
        # Each is a flag, which is set while it passes bytes, and the two sockets.
        self.connections = []
        self._upstream = ("127.0.0.1", port)
        self._listener = socket.create_server(("127.0.0.1", self.port))
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        _close(self._listener)
        self.cut()

    def silence(self, which=slice(None)):
        for passing, *_ in self.connections[which]:
            passing.clear()

    def cut(self):
        for passing, *ends in list(self.connections):
            _close(*ends)
            passing.set()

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
                if not self.partitioned:
                    passing.set()
                self.connections.append(connection := (passing, client, server))
                for ends in ((client, server), (server, client)):
                    threading.Thread(
                        target=self._pump, args=(connection, *ends), daemon=True
                    ).start()

    def _pump(self, connection, source, sink):
        passing = connection[0]
        with suppress(OSError):
            while (data := source.recv(1 << 16)) and passing.wait():
                sink.sendall(data)
        passing.wait()
        _close(source, sink)
        with suppress(ValueError):
            self.connections.remove(connection)


def _close(*sockets):
    for end in sockets:
        with suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)
        end.close()
