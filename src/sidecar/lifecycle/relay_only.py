"""A relay-only sidecar, which publishes one follower node's ranks under the leader's id."""

import asyncio
import hashlib
import socket
import time

from dynamo.runtime import Client

from sidecar.common.text import printable, worker_name
from sidecar.config import Config
from sidecar.kv_events.collector import Collector
from sidecar.kv_events.discovery import BadEvents, NoEvents, find_feed
from sidecar.lifecycle.card import SHARED_ENGINE_KEY
from sidecar.lifecycle.health import Check, Health
from sidecar.lifecycle.monitor import run_together
from sidecar.lifecycle.runtime import RUNTIME_ENDED, Dynamo
from sidecar.lifecycle.shutdown import Drain, Shutdown, Step
from sidecar.openengine.control import Control, ControlError
from sidecar.openengine.handshake import EngineNotReady, handshake_with_follower
from sidecar.openengine.settings import Feed
from sidecar.telemetry.activity import Activity

_POLL_SECS = 0.5
# A leader that is withdrawn for a moment comes back under the same id.
_LEADER_TIMEOUT_SECS = 5


class RelayOnly:
    """Owns the control channel to its node and the relay of its ranks, on the event loop."""

    def __init__(self, config: Config, dynamo: Dynamo, health: Health, shutdown: Shutdown) -> None:
        self._config = config
        self._dynamo = dynamo
        self._health = health
        self._shutdown = shutdown
        self._control = Control(config.grpc_endpoint, config.grpc_connect_attempt_timeout_secs)
        self._collector = Collector(dynamo.endpoint, self._control, dynamo.metrics)
        self._activity = Activity(dynamo.metrics)
        self._collecting: tuple[Feed, int] | None = None
        self._claim = socket.socket(socket.AF_UNIX)
        self._leader_seen_at = 0.0
        self.drain: Drain | None = None
        self.closers: dict[str, Step] = {
            "closing the KV event relay": self._collector.close,
            "closing Dynamo's runtime": self._close_runtime,
        }

    async def run(self) -> None:
        await self._shutdown.until_requested(
            run_together(self._follow(), self._watch_lease(), self._activity.run())
        )

    def report(self) -> dict[str, object]:
        leader = worker_name(self._collecting[1]) if self._collecting else None
        return {"leader_id_hex": leader, **self._activity.of_kv_events()}

    def status(self) -> dict[str, object]:
        return {}

    def variables_for_restart(self) -> dict[str, str]:
        return {}

    async def _watch_lease(self) -> None:
        """A relay has no entry that it could look for, so it makes one that nothing calls."""
        if self._config.discovery_backend == "kubernetes":  # it has no leases
            return
        component = self._config.endpoint_path.rpartition(".")[0]
        marker = self._dynamo.runtime.endpoint(f"{component}.kv_relay")
        await marker.register_endpoint_instance()
        relays = await marker.client()
        while marker.connection_id() not in relays.instance_ids():
            await asyncio.sleep(_POLL_SECS / 10)
        while marker.connection_id() in relays.instance_ids():
            await asyncio.sleep(_POLL_SECS)
        self._shutdown.request_restart("discovery has dropped this relay")

    async def _follow(self) -> None:
        workers = await self._dynamo.endpoint.client()
        while True:
            try:
                await self._attach(workers)
            except (ControlError, EngineNotReady) as error:
                self._health.report(Check.REGISTRATION, str(error))
            except (NoEvents, BadEvents) as error:
                raise RuntimeError(f"--relay-only has nothing to relay: {error}") from None
            else:
                self._health.report(Check.REGISTRATION, None)
            await asyncio.sleep(_POLL_SECS)

    async def _close_runtime(self) -> None:
        self._dynamo.runtime.shutdown()

    async def _attach(self, workers: Client) -> None:
        engine = await handshake_with_follower(
            self._control, self._config.grpc_connect_attempt_timeout_secs
        )
        feed = find_feed(self._config, engine)
        try:
            leader = await workers.wait_for_instance_by_runtime_data(
                SHARED_ENGINE_KEY, feed.shared_as or "", _POLL_SECS
            )
        except Exception as error:  # Dynamo raises plain ones
            if RUNTIME_ENDED in str(error):
                self._shutdown.request_restart("Dynamo's runtime has shut down")
            if not isinstance(error, TimeoutError):
                raise EngineNotReady(
                    f"discovery does not answer ({printable(error, 200)}); check its backend"
                ) from None
            if self._collecting and time.monotonic() > self._leader_seen_at + _LEADER_TIMEOUT_SECS:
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
            self._collecting = (feed, leader)

    def _claim_ranks(self, feed: Feed) -> None:
        """An abstract socket name is a lock for this host that dies with its holder."""
        ranks = repr((feed.shared_as, [source.rank for source in feed.sources]))
        self._claim.close()
        self._claim = socket.socket(socket.AF_UNIX)
        try:
            self._claim.bind(f"\0trtllm-sidecar-{hashlib.sha256(ranks.encode()).hexdigest()}")
        except OSError:
            raise EngineNotReady("another sidecar on this node relays these ranks") from None
