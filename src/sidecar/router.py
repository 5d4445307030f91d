"""The settings of Dynamo's router, for a frontend or for a model card that overrides them."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dynamo.llm import RouterConfig

# Each mode's name in flags, and in Dynamo's RouterMode.
ROUTER_MODES = {
    "round-robin": "RoundRobin",
    "random": "Random",
    "power-of-two": "PowerOfTwoChoices",
    "least-loaded": "LeastLoaded",
    "device-aware-weighted": "DeviceAwareWeighted",
    "direct": "Direct",
    "kv": "KV",
}


def router_config(mode: str, options: Mapping[str, Any], **kv_options: Any) -> "RouterConfig":
    # Imported late, since reading flags must not load Dynamo.
    from dynamo.llm import KvRouterConfig, RouterConfig, RouterMode

    kv = KvRouterConfig(**kv_options) if mode == "kv" else None
    return RouterConfig(getattr(RouterMode, ROUTER_MODES[mode]), kv, **options)
