"""What one sick engine of four costs a fleet, with our sidecar and with the Rust one.

Requests arrive at a fixed rate, whatever becomes of the earlier ones. The four faults run side by
side, each in a fleet of its own, with every setting at its default.
"""

import argparse
import asyncio
import math
import random
import re
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import uvloop

from benchmarks.client import ask
from sidecar.fake_engine import scripted_tokens
from tests.support.services import start_etcd
from tests.support.stack import OURS, RUST, Stack, http, words

WORKERS = 4
REQUESTS_PER_SECOND = 30
LONG_SHARE = 0.25
LONG_PROMPT = 2000
ANSWER_TOKENS = 8
CLIENT_PATIENCE_SECS = 30
# The frontend's own shunning of a worker lasts half as long.
OUT_FOR_SECS = 10
LONGEST_RETURN_SECS = 30
SAMPLE_SECS = 0.2
MOST_SECS_TO_EJECT = 3
LEAST_SUCCESS = 0.99
CUDA_ERROR = {"kind": "error", "message": "CUDA error: an illegal memory access", "times": 10**9}
EVERY_REQUEST = "fails every request"
# How each is caused, and how it is mended.
FAULTS = {
    EVERY_REQUEST: (lambda e: e.inject(**CUDA_ERROR), lambda e: e.post("reset")),
    "fails long prompts": (
        lambda e: e.inject(**CUDA_ERROR, min_prompt_tokens=LONG_PROMPT),
        lambda e: e.post("reset"),
    ),
    "hangs": (lambda e: e.post("condition", wedged=True), lambda e: e.post("condition")),
    "dies": (lambda e: e.kill(), lambda e: e.start() or e.wait_ready()),
}


@dataclass
class Result:
    requests: int
    success: float
    out_after_secs: float
    back_after_secs: float


async def send_load(frontend, seconds):
    """Gives whether each request got its exact answer."""

    async def succeeds(prompt):
        body = {"model": frontend.model, "prompt": prompt, "max_tokens": ANSWER_TOKENS}
        reply = await ask(frontend.port, body, CLIENT_PATIENCE_SECS)
        return reply.answer == (words(scripted_tokens(prompt, ANSWER_TOKENS)), "length")

    rng = random.Random(1)
    began = time.monotonic()
    requests = []
    for number in range(int(seconds * REQUESTS_PER_SECOND)):
        await asyncio.sleep(began + number / REQUESTS_PER_SECOND - time.monotonic())
        length = LONG_PROMPT if rng.random() < LONG_SHARE else 50
        requests.append(asyncio.create_task(succeeds([rng.randrange(10, 1000)] * length)))
    return await asyncio.gather(*requests)


def routed_to(worker):
    """Dynamo's own count, which both sidecars have, and which leaves out a worker's own trials."""
    with suppress(httpx.TransportError):
        text = http.get(f"{worker.system_url}/metrics").text
        return re.findall(r'dynamo_component_requests_total{.*endpoint="generate".*', text)
    return None


def arrivals(worker, seconds):
    """The times at which the worker is seen to have got further requests."""
    began = time.monotonic()
    count = routed_to(worker)
    while time.monotonic() < began + seconds:
        time.sleep(SAMPLE_SECS)
        if (latest := routed_to(worker)) not in (count, None):
            count = latest
            yield time.monotonic() - began


def measure(program, fault, seconds):
    cause, mend = FAULTS[fault]
    with (
        ThreadPoolExecutor() as threads,
        tempfile.TemporaryDirectory() as folder,
        Stack(Path(folder), DYN_GRACEFUL_SHUTDOWN_GRACE_PERIOD_SECS="5") as stack,
    ):
        stack.variables |= start_etcd(stack)
        workers = [stack.worker(program=program, step_ms=10) for _ in range(WORKERS)]
        frontend = stack.frontend(migration_limit=3)
        frontend.wait_for_workers([worker.engine for worker in workers])
        sick = workers[0]
        cause(sick.engine)
        during = threads.submit(uvloop.run, send_load(frontend, seconds))
        last = max(arrivals(sick, seconds), default=0)
        # Only then, so that no client of the fault's time is saved by its end.
        answers = during.result()
        mend(sick.engine)
        after = threads.submit(uvloop.run, send_load(frontend, LONGEST_RETURN_SECS))
        is_out = last < seconds - OUT_FOR_SECS
        back = next(arrivals(sick, LONGEST_RETURN_SECS), math.inf) if is_out else math.nan
        after.result()
    return Result(len(answers), sum(answers) / len(answers), last if is_out else math.inf, back)


def shown(secs):
    return "-" if math.isnan(secs) else "never" if math.isinf(secs) else f"{secs:.1f} s"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=120, help="how long each fault lasts")
    seconds = parser.parse_args().seconds
    results = {}
    print("| One engine | Sidecar | Requests | Succeed | Out after | Back after |")
    print("|---|---|---|---|---|---|")
    for name, program in {"ours": OURS, "Rust": RUST}.items():
        with ThreadPoolExecutor(len(FAULTS)) as fleets:
            runs = {fault: fleets.submit(measure, program, fault, seconds) for fault in FAULTS}
        for fault, run in runs.items():
            result = results[name, fault] = run.result()
            times = f"{shown(result.out_after_secs)} | {shown(result.back_after_secs)}"
            print(f"| {fault} | {name} | {result.requests} | {result.success:.1%} | {times} |")
    ours = results["ours", EVERY_REQUEST]
    passed = ours.out_after_secs <= MOST_SECS_TO_EJECT and ours.success >= LEAST_SUCCESS
    print("passed" if passed else f"ours misses {MOST_SECS_TO_EJECT} s or {LEAST_SUCCESS:.0%}")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
