"""Dynamo's own HTTP frontend, started from the runtime package alone.

It is the Rust service that `python -m dynamo.frontend` starts, with a few of its flags.
"""

import argparse
import asyncio
import os
import signal
import threading

import uvloop
import zmq

from sidecar.dynamo_io.frontend import router_config, serve_frontend
from sidecar.dynamo_io.runtime import Runtime
from sidecar.dynamo_io.servers import Planes
from sidecar.worker.config import values

# For each connection. ZMQ's own 1,000 would drop events in a burst.
_BROKER_MESSAGES = 100_000


def _start_broker(publish_to: str, subscribe_to: str) -> None:
    """Passes the event plane's messages on, so that no worker has to listen for subscribers."""
    context = zmq.Context()
    inward = context.socket(zmq.XSUB)
    outward = context.socket(zmq.XPUB)
    for socket, address in ((inward, publish_to), (outward, subscribe_to)):
        socket.set_hwm(_BROKER_MESSAGES)
        socket.bind(address)
    threading.Thread(target=zmq.proxy, args=(inward, outward), daemon=True).start()


async def _serve(arguments: argparse.Namespace) -> None:
    loop = asyncio.get_running_loop()
    backend = os.environ.get("DYN_DISCOVERY_BACKEND", "etcd")
    runtime = Runtime(Planes(backend, os.environ.get("DYN_REQUEST_PLANE", "tcp")))
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, runtime.shutdown)
    options = {
        "active_decode_blocks_threshold": arguments.active_decode_blocks_threshold,
        "session_affinity_ttl_secs": arguments.router_session_affinity_ttl_secs,
    }
    conditional = arguments.router_conditional_disagg
    router = router_config(arguments.router_mode, options, conditional_disagg_enabled=conditional)
    address = arguments.http_host, arguments.http_port
    limit = arguments.migration_limit
    await serve_frontend(runtime, *address, router_config=router, migration_limit=limit)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--http-host", default="127.0.0.1")
    parser.add_argument("--http-port", type=int, default=8000)
    parser.add_argument(
        "--router-mode", type=values.checked(values.router_mode), default="round-robin"
    )
    parser.add_argument("--router-conditional-disagg", action="store_true")
    parser.add_argument("--router-session-affinity-ttl-secs", type=int)
    parser.add_argument("--migration-limit", type=int, default=0)
    parser.add_argument("--active-decode-blocks-threshold", type=float)
    parser.add_argument("--event-broker", metavar="IN,OUT", help="also be the ZMQ broker")
    arguments = parser.parse_args()
    if arguments.event_broker:
        _start_broker(*arguments.event_broker.split(","))
    uvloop.run(_serve(arguments))


if __name__ == "__main__":
    main()
