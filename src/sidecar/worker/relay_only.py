"""A relay-only sidecar, which publishes one follower node's ranks under the leader's id."""

import hashlib
import math
import socket
import time
from contextlib import suppress

from sidecar.common import POLL_SECS, REPLY_SECS, SidecarError, worker_name
from sidecar.common.tasks import every, run_together, wait_until
from sidecar.dynamo_io.errors import DynamoError, LeaseLost
from sidecar.dynamo_io.runtime import Endpoint
from sidecar.dynamo_io.servers import least_lease_left
from sidecar.openengine.control import Control, ControlError
from sidecar.openengine.handshake import EngineNotReady, handshake_with_follower
from sidecar.worker.config import Config
from sidecar.worker.health.shutdown import Shutdown, Step
from sidecar.worker.health.states import Check
from sidecar.worker.kv_events.collector import Collector
from sidecar.worker.kv_events.sources import BadEvents, Feed, NoEvents, find_feed
from sidecar.worker.membership.card import SHARED_ENGINE_KEY
from sidecar.worker.membership.report import Extras, Message, Reply, new_report
from sidecar.worker.metrics import Activity, Metrics


class RelayOnly:
    """Owns the control channel to its node and the relay of its ranks, on the event loop."""

    def __init__(self, config: Config, endpoint: Endpoint, metrics: Metrics, shutdown: Shutdown):
        self._config = config
        self._endpoint = endpoint
        self._health = shutdown.health
        self._shutdown = shutdown
        self._control = Control(config.grpc_endpoint, config.grpc_connect_attempt_timeout_secs)
        self._collector = Collector(endpoint, self._control, metrics, config.memory_limit_mib)
        self._activity = Activity(metrics)
        self._collecting: tuple[Feed, int] | None = None
        self._claim = socket.socket(socket.AF_UNIX)
        self._leader_seen_at = -math.inf
        self.closers: dict[str, Step] = {
            "closing the KV event relay": self._collector.close,
            "closing Dynamo's runtime": self._close_runtime,
        }

    async def run(self) -> None:
        await self._shutdown.until_requested(
            run_together(every(POLL_SECS, self._follow), self._watch_lease(), self._activity.run())
        )

    async def drain(self) -> None:
        """A relay has no requests."""

    async def answer(self, message: Message) -> Reply:
        health = self._health
        leader = worker_name(self._collecting[1]) if self._collecting else None
        fields = {"leader_id_hex": leader, **self._activity.of_kv_events()}
        refusal = "it only relays KV events, and gets no requests; name its leader instead"
        report = new_report(self._config, health.state.value, health.reason, **fields)
        return report, Extras(None if message.cordon is None else refusal)

    async def _watch_lease(self) -> None:
        """A relay has no entry that it could look for, so it makes one that nothing calls."""
        if self._config.discovery_backend == "kubernetes":  # it has no leases
            return
        marker = self._endpoint.sibling("kv_relay")

        async def add_marker() -> bool:
            with suppress(DynamoError):  # `_follow` reports it
                await marker.add_instance()
                await marker.watch()
            return await wait_until(lambda: marker.lists_us, POLL_SECS)

        await wait_until(add_marker)
        await wait_until(lambda: not marker.lists_us, None, POLL_SECS)
        self._shutdown.request_restart("discovery has dropped this relay")

    async def _follow(self) -> None:
        try:
            await self._attach()
        except (ControlError, EngineNotReady) as error:
            self._health.report(Check.REGISTRATION, str(error))
        except LeaseLost:
            self._shutdown.request_restart("Dynamo's runtime has shut down")
        except DynamoError as error:
            # Events go on reaching the routers meanwhile.
            if time.monotonic() > self._leader_seen_at + least_lease_left():
                problem = f"discovery does not answer ({error}); check its backend"
                self._health.report(Check.REGISTRATION, problem)
        except (NoEvents, BadEvents) as error:
            raise SidecarError(
                f"--relay-only has nothing to relay: {error.cause}", error.remedy
            ) from None
        else:
            self._health.report(Check.REGISTRATION, None)

    async def _close_runtime(self) -> None:
        self._endpoint.runtime.shutdown()

    async def _attach(self) -> None:
        engine = await handshake_with_follower(
            self._control, self._config.grpc_connect_attempt_timeout_secs
        )
        feed = find_feed(self._config, engine)
        # A leader that is withdrawn for a moment comes back under the same id.
        leader = await self._endpoint.find(SHARED_ENGINE_KEY, feed.shared_as or "", REPLY_SECS)
        if leader is None:
            if self._collecting:
                await self._collector.collect(None, engine.server.instance_id)
                self._collecting = None
                self._claim.close()
            raise EngineNotReady(
                "no leader leaves this engine's ranks to us",
                "its sidecar needs --kv-events-local-only, and the same namespace and role as "
                "this one",
            )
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
