"""The connection to an engine's events, on real ZMQ."""

import asyncio
from contextlib import closing

import pytest
import zmq
import zmq.asyncio

from sidecar.common.network import ZmqAddress
from sidecar.worker.kv_events.sockets import Backlog, SourceSockets
from sidecar.worker.kv_events.sources import Source
from tests.support.proxy import Proxy


@pytest.mark.parametrize("is_silent", [True, False], ids=["silent", "idle"])
async def test_a_quiet_connection_is_renewed_and_the_next_batch_arrives(monkeypatch, is_silent):
    monkeypatch.setattr("sidecar.worker.kv_events.sockets.RENEW_AFTER_SECS", 0.01)
    with zmq.asyncio.Context() as context, context.socket(zmq.XPUB) as engine:
        engine.linger = 0
        engine.xpub_verbose = True
        with Proxy(engine.bind_to_random_port("tcp://127.0.0.1")) as proxy:
            source = Source(0, ZmqAddress.parse(f"tcp://{proxy.address}"))
            with closing(
                SourceSockets(context, Backlog(), source, pytest.fail, ipv6=False)
            ) as link:
                await link.connect()
                await asyncio.wait_for(engine.recv(), 30)
                if is_silent:
                    proxy.silence()
                assert await link.next_batch(0.01) is None
                # The new connection's subscription.
                await asyncio.wait_for(engine.recv(), 30)
                await engine.send_multipart([b"", (7).to_bytes(8, "big"), b"events"])
                assert (await link.next_batch(30)).number == 7
