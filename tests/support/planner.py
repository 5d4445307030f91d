"""Dynamo's own subscriber for forward-pass metrics, in a process that prints what it receives."""

import asyncio
import json
import os
import sys
import time

import msgspec

_MARK = "forward pass "
_FIGURES = {
    "wall_time": (None, "wall_time"),
    "decode_requests": ("scheduled_requests", "num_decode_requests"),
    "decode_kv_tokens": ("scheduled_requests", "sum_decode_kv_tokens"),
    "prefill_tokens": ("scheduled_requests", "sum_prefill_tokens"),
    "queued_requests": ("queued_requests", "num_prefill_requests"),
    "queued_tokens": ("queued_requests", "sum_prefill_tokens"),
}


def start_planner(stack, component="backend"):
    planner = stack.run("planner", [sys.executable, __file__, f"dynamo.{component}.generate"])
    planner.wait_for_log("listening")
    return planner


def forward_passes(planner):
    lines = planner.log.split("\n")[:-1]
    return [json.loads(line.removeprefix(_MARK)) for line in lines if line.startswith(_MARK)]


def estimates_and_truth(planner, engine, since, until, summary):
    """For each figure: `summary` of what the planner heard, and of the engine's true steps."""
    heard = [p for p in forward_passes(planner) if since < p["at"] < until and p["wall_time"]]
    steps = [step for step in engine.get("steps") if since < step["at"] < until]
    return {
        name: (
            summary(p[group][field] if group else p[field] for p in heard),
            summary(step[name] for step in steps),
        )
        for name, (group, field) in _FIGURES.items()
    }


async def _listen(path):
    from dynamo.llm import FpmEventSubscriber
    from dynamo.runtime import DistributedRuntime

    runtime = DistributedRuntime(
        asyncio.get_running_loop(), os.environ["DYN_DISCOVERY_BACKEND"], "tcp"
    )
    subscriber = FpmEventSubscriber(runtime.endpoint(path))
    print("listening", flush=True)
    while payload := await asyncio.to_thread(subscriber.recv):
        fields = {**msgspec.msgpack.decode(payload), "at": time.time()}
        print(f"{_MARK}{json.dumps(fields)}", flush=True)


if __name__ == "__main__":
    sys.path.pop(0)
    asyncio.run(_listen(sys.argv[1]))
