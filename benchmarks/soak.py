"""A seeded mix of good requests, bad ones, disconnects and faults, with every answer checked.

Two aggregated workers serve one model; one prefill and two decode workers serve another. Faults
strike the first aggregated and the first decode engine. No sidecar is ever restarted.
"""

import argparse
import asyncio
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import httpx
import uvloop

from benchmarks.client import ask
from benchmarks.processes import memory_mb, socket_count
from sidecar.fake_engine import scripted_tokens
from tests.support.stack import Stack, words
from tests.support.waiting import wait_until

CLIENTS = 64
MAX_GROWTH = {"MB": 8, "tasks": 2, "sockets": 4}
STREAM_FAULTS = [
    {"kind": "cut"},
    {"kind": "abort"},
    {"kind": "status", "code": "UNAVAILABLE"},
    {"kind": "error", "code": "OVERLOADED"},
    {"kind": "error", "retryable": True},
    {"kind": "stall", "seconds": 0.2},
]
BAD_OPTIONS = [
    {"min_tokens": 4096, "max_tokens": None},
    {"nvext": {"agent_hints": {"priority": 1}}},
    {"guided_regex": "a"},
    {"allowed_token_ids": [10]},
]


class Soak:
    def __init__(self, stack, seed):
        self.seed, self.counts, self.wrong = seed, Counter(), []
        self.workers, self.slowest = {}, {}
        for name in ("agg 1", "agg 2", "prefill 1", "decode 1", "decode 2"):
            role = name.split()[0]
            model = "whole" if role == "agg" else "split"
            sidecar = {"namespace": model, "served_model_name": model}
            sidecar |= {"engine_freeze_timeout_secs": 3, "engine_progress_timeout_secs": 4}
            self.workers[name] = stack.worker(role, sidecar=sidecar, step_ms=2, kv_blocks=8192)
        self.frontend = stack.frontend(migration_limit=8)
        for model in ("whole", "split"):
            self.frontend.model = model
            names = [name for name in self.workers if name.startswith("agg") == (model == "whole")]
            self.frontend.wait_for_workers([self.workers[name].engine for name in names])

    @property
    def requests(self):
        return sum(self.counts[kind] for kind in ("whole", "refused", "cancelled", "wrong"))

    async def one_request(self, rng):
        prompt = [rng.randrange(10, 1000)] * rng.randrange(1, 80)
        model = rng.choice(["whole", "whole", "split"])
        body = {"model": model, "prompt": prompt, "max_tokens": rng.randint(1, 12)}
        kind = rng.choices(["whole", "refused", "cancelled"], [90, 5, 5])[0]
        if kind == "refused":
            reply = await ask(self.frontend.port, body | rng.choice(BAD_OPTIONS))
            right = reply.status == 400
        elif kind == "cancelled":
            body |= {"max_tokens": 1000, "stream": True}
            reply, right = await ask(self.frontend.port, body, rng.uniform(0, 0.08)), True
        else:
            body |= {"stream": rng.random() < 0.5, "logprobs": rng.choice([None] * 4 + [2])}
            reply = await ask(self.frontend.port, body)
            right = reply.answer == (words(scripted_tokens(prompt, body["max_tokens"])), "length")
        self.counts[kind if right else "wrong"] += 1
        if not right and len(self.wrong) < 10:
            self.wrong.append(f"{kind} on {model}: {reply.raw[-300:]}")

    def cause_faults(self, rng, going_on):
        whole, decode = self.workers["agg 1"], self.workers["decode 1"]
        while going_on():
            for _ in range(20):
                # Before its first token, a fault on decode leaves a handoff to the timeout.
                worker, earliest = rng.choice([(whole, 0), (decode, 1)])
                fault = {**rng.choice(STREAM_FAULTS), "after_tokens": rng.randint(earliest, 4)}
                worker.engine.inject(**fault)
                self.counts["stream faults"] += 1
                time.sleep(0.25)
            self.break_and_mend(whole, rng.choice(["kills", "freezes", "wedges", "crashes"]))

    def break_and_mend(self, worker, how):
        engine = worker.engine
        if how == "kills":
            engine.kill()
        elif how == "freezes":
            engine.signal(signal.SIGSTOP)
        else:
            with suppress(httpx.TransportError):  # a crashed engine may exit before it replies
                engine.post("condition", wedged=how == "wedges", crash=how == "crashes")
        self.time_until(worker, "withdrawn", how)
        if how == "freezes":
            engine.signal(signal.SIGCONT)
        elif how == "wedges":
            engine.post("condition")
        else:
            engine.kill()
            engine.start()
            engine.wait_ready()
        self.time_until(worker, "serving", how)
        self.counts[how] += 1

    def time_until(self, worker, state, how):
        began = time.monotonic()
        worker.wait_for_state(state)
        key = f"{state} after {how}"
        self.slowest[key] = max(self.slowest.get(key, 0), round(time.monotonic() - began, 1))

    def run(self, seconds, requests):
        deadline, phase = time.monotonic() + seconds, f"{self.seed}/{self.requests > 0}"

        def going_on():
            return time.monotonic() < deadline or self.requests < requests

        async def client(rng):
            while going_on():
                await self.one_request(rng)

        async def clients():
            await asyncio.gather(*(client(random.Random(f"{phase}/{n}")) for n in range(CLIENTS)))

        # Engines are restarted from this thread, since each dies with the thread that started it.
        traffic = threading.Thread(target=uvloop.run, args=[clients()], daemon=True)
        traffic.start()
        self.cause_faults(random.Random(phase), traffic.is_alive)

    def at_rest(self):
        """Each sidecar's use of resources, once nothing is left in it or its engine."""

        def busy(worker):
            state, status = worker.engine.state, worker.status
            held = state["open_requests"], state["sessions"]["held"], state["used_blocks"]
            return any((*held, status["open_requests"], status["open_engine_calls"]))

        # Well below the 60 s after which the engine would drop a handoff by itself.
        wait_until(lambda: not any(map(busy, self.workers.values())), "all work to end", 15)
        return {
            name: {
                "MB": round(memory_mb(worker.sidecar.popen.pid), 1),
                "tasks": min(worker.status["tasks"] for _ in range(5)),
                "sockets": socket_count(worker.sidecar.popen.pid),
            }
            for name, worker in self.workers.items()
        }


def report(soak, warm, end):
    problems = list(soak.wrong)
    sessions = soak.workers["prefill 1"].engine.state["sessions"]
    print(f"{soak.requests} requests: {dict(soak.counts)}\nhandoffs: {sessions}")
    print(f"slowest, in seconds: {dict(sorted(soak.slowest.items()))}")
    if sessions["expired"]:
        problems.append(f"{sessions['expired']} handoffs were freed only by the timeout")
    for name in soak.workers:
        print(
            f"{name:10}",
            *(f"{what} {warm[name][what]} -> {end[name][what]};" for what in MAX_GROWTH),
        )
        grown = [
            what for what, most in MAX_GROWTH.items() if end[name][what] > warm[name][what] + most
        ]
        problems += [f"{name} grew in {what}" for what in grown]
    print("\n".join(problems) or "passed")
    return bool(problems)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=120, help="shortest run after warm-up")
    parser.add_argument("--requests", type=int, default=100_000, help="fewest after warm-up")
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="soak-"))
    print(f"The logs are in {folder}", flush=True)
    with Stack(folder) as stack:
        soak = Soak(stack, arguments.seed)
        soak.run(0, arguments.requests // 10)
        warm = soak.at_rest()
        soak.run(arguments.seconds, soak.requests + arguments.requests)
        return report(soak, warm, soak.at_rest())


if __name__ == "__main__":
    sys.exit(main())
