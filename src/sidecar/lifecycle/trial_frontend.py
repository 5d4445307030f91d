"""A program that registers a model in a discovery of its own, and has Dynamo's frontend load it.

It prints the model card as one line, and `loaded` as another. The frontend says only in its log
why it cannot load a model, so model_files.py runs this as a process and reads that log.
"""

import argparse
import asyncio
import json
import os
import socket
import sys
from contextlib import closing, suppress
from http.client import HTTPConnection

from dynamo.llm import (
    EngineType,
    EntrypointArgs,
    FpmEventSubscriber,
    ModelInput,
    ModelType,
    WorkerType,
    make_engine,
    register_model,
    run_input,
)
from dynamo.runtime import DistributedRuntime

from sidecar.router import router_config

_POLL_SECS = 0.02


def _lists_a_model(port: int) -> bool:
    with suppress(OSError), closing(HTTPConnection("127.0.0.1", port, timeout=5)) as frontend:
        frontend.request("GET", "/v1/models")
        return bool(json.load(frontend.getresponse()).get("data"))
    return False


async def _register_and_load(arguments: argparse.Namespace) -> None:
    runtime = DistributedRuntime(asyncio.get_running_loop(), "mem", "tcp", event_plane="zmq")
    endpoint = runtime.endpoint("trial.backend.generate")
    mode, options = json.loads(arguments.router)
    await register_model(
        ModelInput.Tokens,
        ModelType.Chat if arguments.load == "chat" else ModelType.Completions,
        endpoint,
        arguments.folder,
        arguments.name,
        worker_type=WorkerType.Aggregated,
        custom_template_path=arguments.template or None,
        model_aliases=json.loads(arguments.aliases) or None,
        router_config=router_config(mode, options) if mode else None,
    )
    cards = FpmEventSubscriber(endpoint)
    cards.start_tracking()
    while not cards.get_model_cards():
        await asyncio.sleep(_POLL_SECS)
    print(json.dumps({"card": json.loads(*cards.get_model_cards().values())}), flush=True)
    if not arguments.load:
        return
    await endpoint.register_endpoint_instance()
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    entrypoint = EntrypointArgs(EngineType.Dynamic, http_host="127.0.0.1", http_port=port)
    engine = await make_engine(runtime, entrypoint)
    frontend = asyncio.ensure_future(run_input(runtime, "http", engine))
    while not _lists_a_model(port):
        if frontend.done():
            return
        await asyncio.sleep(_POLL_SECS)
    print(json.dumps({"loaded": True}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in ("--folder", "--name", "--template", "--aliases", "--router", "--load"):
        parser.add_argument(flag)
    loop = asyncio.new_event_loop()
    # The input closes when the sidecar has gone.
    loop.add_reader(sys.stdin, os._exit, 1)
    try:
        loop.run_until_complete(_register_and_load(parser.parse_args()))
    except Exception as error:  # Dynamo raises plain ones
        print(json.dumps({"refusal": str(error)}), flush=True)
    os._exit(0)


if __name__ == "__main__":
    main()
