"""A relay-only sidecar, which publishes one follower node's ranks under the leader's id."""

import asyncio
import hashlib
import logging
import signal
import socket
import time
from contextlib import suppress

from dynamo._core import Client

from sidecar.config import Config
from sidecar.kv_events.collector import Collector
from sidecar.kv_events.discovery import BadEvents, NoEvents, find_feed
from sidecar.kv_events.feed import Feed
from sidecar.lifecycle.http import Reply, Request, serve_http
from sidecar.openengine.control import Control, ControlError
from sidecar.openengine.handshake import EngineNotReady, meet_follower
from sidecar.worker.registration import SHARED_ENGINE_KEY
from sidecar.worker.runtime import open_runtime

logger = logging.getLogger(__name__)

_POLL_SECS = 0.5
# A leader that is withdrawn for a moment comes back under the same id.
_PATIENCE_SECS = 5


class Follower:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._runtime, self._endpoint, metrics = open_runtime(config)
        self._control = Control(config.grpc_endpoint, config.grpc_connect_attempt_timeout_secs)
        self._collector = Collector(
            self._endpoint, self._control, metrics, local_indexer=config.keeps_kv_index
        )
        self._collecting: tuple[Feed, int] | None = None
        self._state, self._reason = "waiting", "the engine has not answered yet"
        self._claim = socket.socket(socket.AF_UNIX)
        self._leader_seen_at = 0.0

    async def run(self) -> None:
        config, task = self._config, asyncio.create_task(self._follow())
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        if config.probe_port:
            self._probes = await serve_http(config.probe_host, config.probe_port, self._answer)
        try:
            with suppress(asyncio.CancelledError):
                await task
        finally:
            await self._collector.close()
            self._runtime.shutdown()

    async def _answer(self, request: Request) -> Reply:
        summary: dict[str, object] = {"state": self._state, "reason": self._reason}
        if request.path not in ("/live", "/ready", "/status"):
            return 404, {"error": "a relay-only sidecar has /live, /ready and /status"}
        return 503 if request.path == "/ready" and self._state != "serving" else 200, summary

    async def _follow(self) -> None:
        workers = await self._endpoint.client()
        while True:
            try:
                await self._attach(workers)
                news = "serving", "this node's ranks are relayed under the leader's id"
            except (ControlError, EngineNotReady) as error:
                news = "waiting", str(error)
            except (NoEvents, BadEvents) as error:
                raise RuntimeError(f"--relay-only has nothing to relay: {error}") from None
            if news != (self._state, self._reason):
                self._state, self._reason = news
                logger.info("now %s: %s", *news)
            await asyncio.sleep(_POLL_SECS)

    async def _attach(self, workers: Client) -> None:
        engine = await meet_follower(self._control, self._config.grpc_connect_attempt_timeout_secs)
        feed = find_feed(self._config, engine)
        try:
            leader = await workers.wait_for_instance_by_runtime_data(
                SHARED_ENGINE_KEY, feed.shared_as or "", _POLL_SECS
            )
        except Exception:  # Dynamo's timeout is a plain one
            if self._collecting and time.monotonic() > self._leader_seen_at + _PATIENCE_SECS:
                await self._collector.collect(None, engine.server.instance_id)
                self._collecting = None
                self._claim.close()
            raise EngineNotReady(
                "no leader leaves this engine's ranks to us; its sidecar needs "
                "--kv-events-local-only, and the same namespace and role as this one"
            ) from None
        self._leader_seen_at = time.monotonic()
        if self._collecting != (feed, leader):
            self._claim_ranks(feed)
            await self._collector.collect(feed, engine.server.instance_id, leader)
            self._collecting = feed, leader

    def _claim_ranks(self, feed: Feed) -> None:
        """An abstract socket name is a lock for this host that dies with its holder."""
        ranks = repr((feed.shared_as, [source.rank for source in feed.sources]))
        self._claim.close()
        self._claim = socket.socket(socket.AF_UNIX)
        try:
            self._claim.bind(f"\0trtllm-sidecar-{hashlib.sha256(ranks.encode()).hexdigest()}")
        except OSError:
            raise EngineNotReady("another sidecar on this node relays these ranks") from None
