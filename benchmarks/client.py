"""A streaming HTTP client that is cheap enough not to be what a benchmark measures."""

import asyncio
import json
import time

_IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "aGkh" * 750_000}}
# With 3 MB.
IMAGE_CHAT = [{"role": "user", "content": [{"type": "text", "text": "w20"}, _IMAGE]}]


class Exchange(asyncio.Protocol):
    """One request on a fresh connection: a reused one adds a 40 ms delayed-ACK wait."""

    def __init__(self, request):
        self._request = request
        self.reads = []
        self.closed = asyncio.get_running_loop().create_future()

    def connection_made(self, transport):
        self.transport, self.started = transport, time.perf_counter()
        transport.write(self._request)
        del self._request

    def data_received(self, data):
        self.reads.append((time.perf_counter(), data))

    def connection_lost(self, error):
        if not self.closed.done():
            self.closed.set_result(None)

    @property
    def raw(self):
        return b"".join(data for _, data in self.reads)

    @property
    def status(self):
        return int(self.reads[0][1].split()[1]) if self.reads else 0

    @property
    def events(self):
        body = self.raw.partition(b"\r\n\r\n")[2]
        lines = (line.removeprefix(b"data: ") for line in body.splitlines())
        return [json.loads(line) for line in lines if line.startswith(b"{")]

    @property
    def answer(self):
        """The text and the finish reason of a completion, streamed or not."""
        choices = [choice for event in self.events for choice in event.get("choices", ())]
        text = "".join(choice["text"] for choice in choices).strip()
        return text, choices[-1].get("finish_reason") if choices else None

    @property
    def token_times(self):
        return [at for at, data in self.reads if b'"text":" w' in data]


def encoded(route, body):
    payload = json.dumps(body).encode()
    head = f"POST /v1/{route} HTTP/1.0\r\ncontent-type: application/json\r\n"
    return f"{head}content-length: {len(payload)}\r\n\r\n".encode() + payload


async def ask(port, body, leave_after=120, route="completions"):
    return await send(port, encoded(route, body), leave_after)


async def send(port, request, leave_after=120):
    exchange = Exchange(request)
    await asyncio.get_running_loop().create_connection(lambda: exchange, "127.0.0.1", port)
    await asyncio.wait([exchange.closed], timeout=leave_after)
    exchange.transport.abort()
    return exchange
