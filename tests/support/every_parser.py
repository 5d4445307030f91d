"""A program that serves one engine under each parser, as a model of that name.

Its first argument is `reasoning` or `tools`, and the rest are the sidecar's flags. It uses the
sidecar's own card and handler. A process for each would take minutes to start.
"""

import asyncio
import sys
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import AsyncMock

from sidecar.dynamo_io.cards import add_card
from sidecar.dynamo_io.offers import parser_names
from sidecar.dynamo_io.runtime import Endpoint, Runtime
from sidecar.dynamo_io.servers import Planes
from sidecar.openengine.control import Control
from sidecar.openengine.handshake import handshake
from sidecar.openengine.pool import Pool
from sidecar.worker.config import parse_config
from sidecar.worker.engine_settings import effective_settings
from sidecar.worker.membership.card import make_card
from sidecar.worker.membership.suspects import Suspects
from sidecar.worker.memory import MemoryBudget
from sidecar.worker.metrics import Metrics
from sidecar.worker.model import prepare_model
from sidecar.worker.requests.handler import AggregatedRole, Handler
from sidecar.worker.requests.open_requests import OpenRequests
from sidecar.worker.requests.passing import Passing
from sidecar.worker.requests.quarantine import Quarantine
from sidecar.worker.requests.recovery import Recovery

# For gpt_oss and harmony, the frontend would download a vocabulary.
NAMES = sorted(set(parser_names(for_tools=False)) - {"gpt_oss"})
TOOL_NAMES = sorted(set(parser_names(for_tools=True)) - {"harmony"})


async def serve(kind, *flags):
    runtime = Runtime(Planes("etcd", "tcp"))
    base = parse_config(flags, {})
    control = Control(base.grpc_endpoint, 30)
    engine = await handshake(control, base.model_path, 30)
    pool = Pool.to(base.grpc_endpoint, "builtin", 1, 30)
    model = await prepare_model(replace(base, verify_model=False))
    serving = []
    for number, name in enumerate(TOOL_NAMES if kind == "tools" else NAMES):
        setting = "dyn_tool_call_parser" if kind == "tools" else "dyn_reasoning_parser"
        config = replace(base, **{setting: name})
        settings = replace(effective_settings(config, engine), vocabulary=model.vocabulary)
        requests = OpenRequests(
            pool, control, Metrics(), SimpleNamespace(prompts=None, budget=MemoryBudget())
        )
        requests.settings = settings
        role = AggregatedRole(requests)
        endpoint = Endpoint(runtime, f"{base.namespace}{number}.backend.generate")
        suspects = Suspects(endpoint, endpoint, {})
        quarantine = Quarantine(suspects, requests, role.checks, 1)
        passing = Passing(SimpleNamespace(allowed=AsyncMock(return_value={})), suspects)
        handler = Handler(role, Recovery(1, requests, role.checks, passing, quarantine))
        card = make_card(settings, model, {})
        card = replace(card, model_name=f"{base.namespace}/{name}", endpoint_types=("chat",))
        await add_card(endpoint, card, set())
        serving.append(asyncio.create_task(endpoint.serve(handler.generate)))
    await asyncio.gather(*serving)


if __name__ == "__main__":
    asyncio.run(serve(*sys.argv[1:]))
