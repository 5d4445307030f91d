"""This worker's entry in Dynamo's discovery."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Any

from dynamo._core import Endpoint, unregister_model

from sidecar.config import Config
from sidecar.lifecycle.card import FLEET_WIDE_FACTS, Placement, card_facts, register
from sidecar.lifecycle.startup import announce_target
from sidecar.openengine.pool import Pool
from sidecar.translate.request import Target
from sidecar.worker.handler import Handler

logger = logging.getLogger(__name__)

_DISCOVERY_TIMEOUT_SECS = 10
# A frontend refuses a card that changes in place, so it must see the old one go.
_CARD_GAP_SECS = 1.5
# One greedy token, which every role runs whole, so that no KV session is made.
_CANARY = {
    "token_ids": [1],
    "stop_conditions": {"max_tokens": 1},
    "sampling_options": {"temperature": 0},
}


def _bounded(call: Awaitable[Any]) -> Awaitable[Any]:
    return asyncio.wait_for(call, _DISCOVERY_TIMEOUT_SECS)


class Registration:
    def __init__(
        self,
        config: Config,
        endpoint: Endpoint,
        pool: Pool,
        handler: Handler,
        on_new_engine: Callable[[Target], Awaitable[None]],
    ) -> None:
        self.target: Target | None = None
        self.placement = Placement()
        self.worker_id = endpoint.connection_id()
        self.listed = False
        # Awaited with each new engine, before requests go to it.
        self._on_new_engine = on_new_engine
        # Done when Dynamo stops serving the endpoint.
        self.serving: asyncio.Future[Any] | None = None
        self._config = config
        self._endpoint = endpoint
        self._pool = pool
        self._handler = handler
        self._card: dict[str, Any] | None = None

    async def join(self, target: Target) -> None:
        await _bounded(self._pool.connect())
        if not (self.target and self.target.engine.is_same_engine(target.engine)):
            announce_target(self._config, target)
            self._handler.target = target
            await self._on_new_engine(target)
            await self._register(target)
            self.target = target
        # From here on there is something to undo, even if the call below fails half-way.
        self.listed = True
        if self.serving is None:
            await self._start_serving()
        else:
            await _bounded(self._endpoint.register_endpoint_instance())

    async def remove_instance(self) -> None:
        if self.listed:
            await _bounded(self._endpoint.unregister_endpoint_instance())
            self.listed = False

    async def remove_card(self) -> None:
        if self._card is not None:
            await _bounded(unregister_model(self._endpoint))
            self._card = None

    async def _register(self, target: Target) -> None:
        facts = card_facts(target)
        if facts == self._card:
            return
        for name, before in (self._card or {}).items():
            if before != facts[name] and name in FLEET_WIDE_FACTS:
                logger.warning(
                    "the engine's %s changed from %s to %s, so this worker registers again. The "
                    "frontend rejects a worker whose card differs from its peers': roll such a "
                    "change out under a new DYN_NAMESPACE_WORKER_SUFFIX",
                    name,
                    before,
                    facts[name],
                )
        if self._card is not None:
            await self.remove_card()
            await asyncio.sleep(_CARD_GAP_SECS)
        await register(self._endpoint, self._config, target, self.placement)
        self._card = facts

    async def _start_serving(self) -> None:
        config, endpoint, canary = self._config, self._endpoint, None
        # With a payload, Dynamo's /live would follow the endpoint even when the canary is off.
        if config.canary_enabled:
            canary = {**(config.canary_payload or _CANARY), "_HEALTH_CHECK": True}
        self.serving = serving = asyncio.ensure_future(
            endpoint.serve_endpoint(self._handler.generate, health_check_payload=canary)
        )
        # Dynamo lists the instance in the background, and says so only through discovery.
        peers = await _bounded(endpoint.client())
        while self.worker_id not in peers.instance_ids() and not serving.done():
            await asyncio.wait([serving], timeout=0.02)
        logger.info("serving '%s' as %s", config.model_name, config.endpoint_path)
