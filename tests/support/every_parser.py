"""A program that serves one engine under each reasoning parser, as a model of that name.

It uses the sidecar's own card and handler. A process for each would take minutes to start.
"""

import asyncio
import sys
from dataclasses import replace
from pathlib import Path

from dynamo._core import get_reasoning_parser_names
from dynamo.runtime import DistributedRuntime

from sidecar.common.vocabulary import Vocabulary
from sidecar.config import parse_config
from sidecar.lifecycle.card import Card, register_card
from sidecar.lifecycle.startup import effective_settings
from sidecar.openengine.control import Control
from sidecar.openengine.handshake import handshake
from sidecar.openengine.pool import Pool
from sidecar.serving.handler import Handler
from sidecar.serving.inflight import InFlight
from sidecar.serving.roles import Aggregated
from sidecar.telemetry.metrics import Metrics

# For gpt_oss, the frontend would download a vocabulary.
NAMES = sorted(set(get_reasoning_parser_names()) - {"gpt_oss"})


async def serve(flags):
    runtime = DistributedRuntime(asyncio.get_running_loop(), "file", "tcp")
    base = parse_config(flags, {})
    control = Control(base.grpc_endpoint, 30)
    engine = await handshake(control, base.model_path, 30)
    inflight = InFlight(Pool.to(base.grpc_endpoint, "builtin", 1, 30), control)
    vocabulary = Vocabulary.read(Path(base.model_path))
    serving = []
    for number, name in enumerate(NAMES):
        config = replace(base, dyn_reasoning_parser=name)
        handler = Handler(inflight, Aggregated(inflight), Metrics())
        handler.settings = replace(effective_settings(config, engine), vocabulary=vocabulary)
        endpoint = runtime.endpoint(f"{base.namespace}{number}.backend.generate")
        card = Card.of(handler.settings, base.model_path, f"{base.namespace}/{name}", ("chat",))
        await register_card(endpoint, config, card, set(), {})
        serving.append(endpoint.serve_endpoint(handler.generate))
    await asyncio.gather(*serving)


if __name__ == "__main__":
    asyncio.run(serve(sys.argv[1:]))
