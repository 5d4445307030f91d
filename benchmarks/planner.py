"""How far the forward-pass estimates are from the fake engine's true steps."""

import asyncio
import random
import tempfile
import time
from pathlib import Path
from statistics import fmean

import uvloop

from benchmarks.client import ask
from tests.support.planner import estimates_and_truth, start_planner
from tests.support.stack import Stack

WARM_UP_SECS, SECONDS = 4, 15
ENGINE = {"step_ms": 20, "prefill_ms_per_token": 0.02, "iteration_stats": True}
# Role, clients, output tokens, and what differs in the engine.
CASES = {
    "aggregated, with room": ("agg", 32, 200, {}),
    "aggregated, half of the requests queued": ("agg", 32, 200, {"max_batch_size": 16}),
    "prefill, saturated": ("prefill", 16, 2, {"max_num_tokens": 2048}),
}


async def keep_asking(frontend, rng, tokens, until):
    while time.time() < until:
        prompt = [rng.randrange(10, 1000) for _ in range(rng.randrange(256, 768))]
        length = rng.randint(tokens // 2, tokens * 3 // 2)
        await ask(frontend.port, {"model": frontend.model, "prompt": prompt, "max_tokens": length})


def measure(stack, role, clients, tokens, engine):
    planner = start_planner(stack, "prefill" if role == "prefill" else "backend")
    worker = stack.worker(role, variables={"DYN_FORWARDPASS_METRIC_PORT": "1"}, **ENGINE, **engine)
    if role == "prefill":
        stack.worker("decode")
    frontend = stack.frontend().wait_ready()
    since = time.time() + WARM_UP_SECS

    async def load():
        rngs = map(random.Random, range(clients))
        await asyncio.gather(*(keep_asking(frontend, rng, tokens, since + SECONDS) for rng in rngs))

    uvloop.run(load())
    return estimates_and_truth(planner, worker.engine, since, since + SECONDS, fmean)


def main():
    for case, arguments in CASES.items():
        with tempfile.TemporaryDirectory() as folder, Stack(Path(folder)) as stack:
            print(case)
            for name, (estimate, truth) in measure(stack, *arguments).items():
                error = f"{estimate / truth - 1:+.1%}" if truth else ""
                print(
                    f"  {name:18}{estimate:12.4f} estimated{truth:12.4f} true  {error}", flush=True
                )


if __name__ == "__main__":
    main()
