"""A program that registers a card in a discovery of its own, and has Dynamo's frontend load it.

It prints the card's JSON as one line, and `loaded` as another. Workaround, to 1.7: Dynamo computes
a card only by registering it, and the frontend says only in its log why it cannot load a model.
"""

import asyncio
import json
import os
import socket
import sys
from contextlib import suppress

from sidecar.common.fetching import FetchFailed
from sidecar.common.tasks import run_together
from sidecar.common.timing import FAST_POLL_SECS
from sidecar.dynamo_io.cards import Card, CardWatch, add_card
from sidecar.dynamo_io.errors import DynamoError
from sidecar.dynamo_io.frontend import listed_models, serve_frontend
from sidecar.dynamo_io.runtime import Endpoint, Runtime
from sidecar.dynamo_io.servers import Planes


async def _register_and_load(card: Card, *, loads: bool) -> None:
    endpoint = Endpoint(Runtime(Planes("mem", "tcp", "zmq")), "trial.backend.generate")
    await add_card(endpoint, card, set())
    watch = CardWatch(endpoint)
    while not (cards := await watch.read()):
        await asyncio.sleep(FAST_POLL_SECS)
    print(json.dumps({"card": cards[endpoint.worker_id]}), flush=True)
    if loads:
        await endpoint.add_instance()
        with socket.create_server(("127.0.0.1", 0)) as spare:
            port = spare.getsockname()[1]
        await run_together(serve_frontend(endpoint.runtime, "127.0.0.1", port), _report_load(port))


async def _report_load(port: int) -> None:
    while True:
        await asyncio.sleep(FAST_POLL_SECS)
        with suppress(FetchFailed):
            if listed_models(f"http://127.0.0.1:{port}"):
                print(json.dumps({"loaded": True}), flush=True)
                return


def main(fields: str, step: str) -> None:
    loop = asyncio.new_event_loop()
    # The input closes when the sidecar has gone.
    loop.add_reader(sys.stdin, os._exit, 1)
    try:
        loop.run_until_complete(
            _register_and_load(Card(**json.loads(fields)), loads=step == "load")
        )
    except DynamoError as error:
        print(json.dumps({"refusal": str(error)}), flush=True)
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
