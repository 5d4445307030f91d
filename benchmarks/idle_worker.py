"""The floor for any worker in Python: it has no engine, and sends ready-made chunks.

A prompt means the same as to the engine that costs nothing.
"""

import argparse
import asyncio
import os
import signal
from array import array

import uvloop

from benchmarks.free_engine import TOKEN
from sidecar.dynamo_io.cards import Card, add_card
from sidecar.dynamo_io.runtime import Endpoint, Runtime
from sidecar.dynamo_io.servers import Planes

_LAST = {"token_ids": [], "finish_reason": "length"}


class Worker:
    def __init__(self):
        # For each sender: its chunk, how many are to come, and a future for the last.
        self._streams = {}

    async def generate(self, request, context, response_sender=None):
        ids = request["token_ids"]
        at_once, step_ms, *_ = *(array("i", ids[:8]) if isinstance(ids, bytes) else ids[:2]), 0
        count = request["stop_conditions"]["max_tokens"]
        chunk = {"token_ids": [TOKEN] * min(at_once, count)}
        loop = asyncio.get_running_loop()
        if count > at_once:
            if not self._streams:
                loop.call_soon(self._step, step_ms / 1000)
            self._streams[response_sender] = [chunk, count // at_once, done := loop.create_future()]
            await done
        else:
            response_sender.send(chunk)
        response_sender.send(_LAST)
        response_sender.close()
        return
        yield

    def _step(self, secs):
        for sender, stream in list(self._streams.items()):
            sender.send(stream[0])
            stream[1] -= 1
            if not stream[1]:
                self._streams.pop(sender)[2].set_result(None)
        if self._streams:
            asyncio.get_running_loop().call_later(secs, self._step, secs)


async def _serve(model):
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    endpoint = Endpoint(Runtime(Planes("file", "tcp")), "dynamo.backend.generate")
    await add_card(endpoint, Card(model, model, ("chat", "completions")), set())
    await endpoint.serve(Worker().generate)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model-path")
    uvloop.run(_serve(parser.parse_known_args()[0].model_path))
