"""Model cards in discovery: writing ours, and reading everyone's."""

import asyncio
import functools
import json
import math
import operator
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from dynamo import llm

from sidecar.common import REPLY_SECS, Role
from sidecar.common.tasks import wait_until
from sidecar.dynamo_io.errors import NoSuchCard, bounded, typed_errors
from sidecar.dynamo_io.frontend import router_config
from sidecar.dynamo_io.runtime import Endpoint, FirstTokenSource

Json = Mapping[str, Any]

# What Dynamo puts in a card that names none, as those of the Rust sidecar 1.6.1 do.
DEFAULT_BLOCK_SIZE = 16
_ROUTES = {"chat": llm.ModelType.Chat, "completions": llm.ModelType.Completions}
# Each role's worker type, and the peers without which it cannot serve.
_WORKER_TYPES = {
    Role.AGGREGATED: (llm.WorkerType.Aggregated, None),
    Role.PREFILL: (llm.WorkerType.Prefill, [[llm.WorkerType.Decode]]),
    Role.DECODE: (llm.WorkerType.Decode, [[llm.WorkerType.Prefill]]),
}
# For Dynamo's threads to pass on a listing that has come. On Kubernetes, they wait 0.5 s first.
_SETTLE_SECS = 0.1
KUBERNETES_LISTING_SECS = 1
# A watch that has ended, with the lease for one, would show its last cards for ever.
_REOPEN_AFTER_SECS = 15


@dataclass(frozen=True)
class Card:
    """What a worker registers. When any of it changes, the card must be replaced."""

    model_path: str
    model_name: str
    endpoint_types: tuple[str, ...]
    role: Role = Role.AGGREGATED
    block_size: int = DEFAULT_BLOCK_SIZE
    template: str | None = None
    aliases: tuple[str, ...] = ()
    router_mode: str | None = None
    router_options: Json = field(default_factory=dict)
    # The part `runtime_config`, as it stands in the card's JSON. None leaves a field unset.
    runtime: Json = field(default_factory=dict)


async def add_card(endpoint: Endpoint, card: Card, taints: set[str]) -> None:
    runtime = llm.ModelRuntimeConfig()
    runtime.taints = taints
    fields = dict(card.runtime)
    runtime.set_structural_tag(fields.pop("structural_tag", None))
    for key, data in fields.pop("runtime_data", {}).items():
        runtime.set_engine_specific(key, json.dumps(data))
    for name, value in fields.items():
        if value is not None:
            setattr(runtime, name, value)
    worker_type, needs = _WORKER_TYPES[card.role]
    routes = functools.reduce(
        operator.or_, (_ROUTES[kind] for kind in card.endpoint_types), llm.ModelType.Empty
    )
    router = router_config(card.router_mode, card.router_options) if card.router_mode else None
    with typed_errors(OSError):
        registering = llm.register_model(
            llm.ModelInput.Tokens,
            llm.ModelType.Prefill if card.role is Role.PREFILL else routes,
            endpoint.native,
            card.model_path,
            card.model_name,
            kv_cache_block_size=card.block_size,
            worker_type=worker_type,
            needs=needs,
            runtime_config=runtime,
            custom_template_path=card.template,
            ignore_weights=True,
            model_aliases=list(card.aliases) or None,
            router_config=router,
        )
        await registering


async def remove_card(endpoint: Endpoint) -> None:
    await bounded(llm.unregister_model(endpoint.native))


async def set_taints(endpoint: Endpoint, taints: set[str]) -> None:
    """Workaround, to 1.7: with the taints that the card has already, this is the one call that
    only reads discovery. It raises NoSuchCard if the card has gone."""
    await bounded(llm.update_model_taints(endpoint.native, taints))


async def ask_etcd(endpoint: Endpoint) -> None:
    """One round trip, if discovery is on etcd."""
    if endpoint.runtime.planes.discovery_backend == "etcd":
        with suppress(NoSuchCard):
            await set_taints(endpoint.sibling("no_card"), set())


async def first_token_source(endpoint: Endpoint, role: Role) -> FirstTokenSource | None:
    with typed_errors():
        return await endpoint.native.first_token_source(_WORKER_TYPES[role][0])


async def fetch_model(name: str) -> str:
    """Its folder in the Hugging Face cache, with all that a card needs."""
    with typed_errors():
        return await llm.fetch_model(name, ignore_weights=True)


class CardWatch:
    """The cards on an endpoint, by worker id, our own included.

    Workaround, to 1.7: Dynamo shows them only to a subscriber of the workers' forward-pass
    metrics, which in a large fleet is a lot of traffic. So keep the watch open only briefly.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._is_on_kubernetes = endpoint.runtime.planes.discovery_backend == "kubernetes"
        self._subscriber: llm.FpmEventSubscriber | None = None
        self._listed_at = -math.inf

    async def read(self) -> dict[int, Json]:
        if self._subscriber is None or time.monotonic() > self._listed_at + _REOPEN_AFTER_SECS:
            await self._open()
        assert self._subscriber
        cards = self._subscriber.get_model_cards()
        return {int(worker): json.loads(card) for worker, card in cards.items()}

    async def _open(self) -> None:
        """Dynamo says neither when the first listing is in, nor that the watch has failed. But etcd
        answers reads that were sent after it, and a worker that is listed has a card."""
        self.close()
        await ask_etcd(self._endpoint)
        with typed_errors():
            subscriber = self._subscriber = llm.FpmEventSubscriber(self._endpoint.native)
            subscriber.start_tracking()
        for _ in range(2):
            await ask_etcd(self._endpoint)
        await asyncio.sleep(KUBERNETES_LISTING_SECS if self._is_on_kubernetes else _SETTLE_SECS)
        # The wait is bounded, since a worker that drains has taken its card out first.
        await wait_until(lambda: subscriber.get_model_cards() or self._is_alone, REPLY_SECS / 2)
        self._listed_at = time.monotonic()

    @property
    def _is_alone(self) -> bool:
        return set(self._endpoint.instances) <= {self._endpoint.worker_id}

    def close(self) -> None:
        self._listed_at = -math.inf
        if self._subscriber:
            self._subscriber.shutdown()
            self._subscriber = None
