"""What each fault costs a fleet, with our sidecar and with the newest Rust one that installs.

Plain, JSON and n = 2 requests arrive at a fixed rate, whatever becomes of the earlier ones. Each
fault has a fleet of its own, with every setting at its default. The Rust sidecar refuses n = 2, so
those requests are left out of its shares.
"""

import argparse
import asyncio
import math
import random
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import cycle, pairwise, product
from pathlib import Path

import uvloop

from benchmarks.client import ask
from scripts.versions import runtime_folder
from sidecar.dynamo_io.offers import TESTED_VERSIONS
from sidecar.fake_engine import scripted_tokens
from tests.support.kv import event_options
from tests.support.services import start_etcd
from tests.support.stack import OURS, RUST, Stack, words

REQUESTS_PER_SECOND = 30
KINDS = {"plain": {}, "JSON": {"guided_json": {"type": "object"}}, "n = 2": {"n": 2}}
ANSWER_TOKENS = 8
PATIENCE_SECS = 15
LONG_PROMPT = 2000
STREAMS_PER_ENGINE = 128
POISON = 1010
SENDINGS = 10
ALWAYS = {"times": 10**9}
CUDA_ERROR = {"kind": "error", "message": "CUDA error: an illegal memory access", **ALWAYS}
QUEUE_FULL = {"kind": "status", "code": "UNAVAILABLE", "message": "the queue is full", **ALWAYS}


@dataclass
class Fleet:
    workers: list
    frontend: object
    is_ours: bool
    migrates: bool
    seconds: float

    @property
    def engines(self):
        return [worker.engine for worker in self.workers]

    def total(self, metric):
        return int(sum(worker.metric(metric) for worker in self.workers)) if self.is_ours else 0

    def ask(self, prompt, tokens=ANSWER_TOKENS, patience=PATIENCE_SECS, **options):
        body = {"model": self.frontend.model, "prompt": prompt, "max_tokens": tokens, **options}
        return ask(self.frontend.port, body, patience)

    async def load(self, prefix=(), long_share=0):
        """Gives, by kind, whether each request got its exact answer in time."""

        async def note(kind, prompt):
            reply = await self.ask(prompt, **KINDS[kind])
            choices = [choice for event in reply.events for choice in event.get("choices", ())]
            got = sorted((choice["index"], choice["text"].strip()) for choice in choices)
            indexes = range(KINDS[kind].get("n", 1))
            right = [(n, words(scripted_tokens(prompt, ANSWER_TOKENS, n))) for n in indexes]
            served[kind].append(got == right)

        served = {kind: [] for kind in KINDS}
        rng = random.Random(1)
        began = time.monotonic()
        requests = []
        for number in range(int(self.seconds * REQUESTS_PER_SECOND)):
            await asyncio.sleep(began + number / REQUESTS_PER_SECOND - time.monotonic())
            length = LONG_PROMPT if rng.random() < long_share else 50
            prompt = [*prefix, *rng.choices(range(10, 1000), k=length)]
            requests.append(asyncio.create_task(note(rng.choice(list(KINDS)), prompt)))
        await asyncio.gather(*requests)
        return served

    def share(self, served, kinds=KINDS):
        counted = [ok for kind in kinds if self.is_ours or kind != "n = 2" for ok in served[kind]]
        return sum(counted) / len(counted)

    async def send_poison(self):
        """Gives the last status."""
        for _ in range(SENDINGS):
            await asyncio.sleep(1)
            reply = await self.ask([20, POISON], 40)
        return reply.status


# Each fault gives what was seen, and whether that meets our target.


async def one_fails(fleet, **limits):
    fleet.engines[0].inject(**CUDA_ERROR, **limits)
    share = fleet.share(await fleet.load(long_share=0.25 if limits else 0))
    return f"{share:.1%} served", share == 1


async def one_is_full(fleet):
    prefix = list(range(10, 522))
    await fleet.ask([*prefix, 10])
    full = max(fleet.engines, key=lambda engine: len(str(engine.calls[-1]["request"])))
    full.inject(**QUEUE_FULL)
    before = full.state["calls"]
    share = fleet.share(await fleet.load(prefix))
    ejections = fleet.total("sidecar_ejections_total")
    was_asked = full.state["calls"] > before
    return f"{share:.1%} served, {ejections} ejected", share == 1 and not ejections and was_asked


async def one_hangs(fleet):
    hung = fleet.engines[0]
    hung.post("condition", wedged=True)
    load = asyncio.create_task(fleet.load())
    began = time.monotonic()
    calls = last_secs = 0
    while not load.done():
        if (latest := await asyncio.to_thread(lambda: hung.state["calls"])) != calls:
            calls, last_secs = latest, time.monotonic() - began
        await asyncio.sleep(0.1)
    share = fleet.share(load.result())
    until = "to the end" if last_secs > fleet.seconds - 1 else f"for {last_secs:.1f} s"
    return f"{share:.1%} served, it gets requests {until}", share >= 0.99 and last_secs <= 5


async def a_request_kills(fleet, after_tokens):
    for engine in fleet.engines:
        engine.inject("crash", prompt_has=POISON, after_tokens=after_tokens)
    served, status = await asyncio.gather(fleet.load(), fleet.send_poison())
    deaths = sum(engine.popen.poll() is not None for engine in fleet.engines)
    share = fleet.share(served, ["plain"])
    is_met = deaths <= (3 if after_tokens else 2) and status == 400
    seen = f"{deaths} die, it ends in {status}, {share:.1%} of plain served"
    return seen, is_met and (share >= 0.99 or not fleet.migrates)


async def a_request_fails_batches(fleet):
    for engine in fleet.engines:
        engine.inject("batch_error", prompt_has=POISON, **ALWAYS)
        # So that there is a batch.
        engine.post("pace", step_ms=60)
    await asyncio.gather(fleet.load(), fleet.send_poison())
    batches = sum(engine.state["failed_batches"] for engine in fleet.engines)
    return f"{batches} batches fail", 0 < batches <= 2


async def two_die(fleet):
    for engine in fleet.engines:
        engine.post("pace", step_ms=200)
    prompts = [[10 + number] for number in range(STREAMS_PER_ENGINE * len(fleet.engines))]
    streams = asyncio.gather(*(fleet.ask(prompt, 60, 90, stream=True) for prompt in prompts))
    load = asyncio.create_task(fleet.load())
    await asyncio.sleep(6)
    for engine in fleet.engines[:2]:
        engine.kill()
    replies = await streams
    await load
    right = ((words(scripted_tokens(prompt, 60)), "length") for prompt in prompts)
    whole = [reply for reply, answer in zip(replies, right, strict=True) if reply.answer == answer]
    gaps = (after - before for reply in whole for before, after in pairwise(reply.token_times))
    wait, share, blocks = (
        max(gaps, default=0),
        len(whole) / len(replies),
        fleet.total("sidecar_blocked_requests"),
    )
    is_met = not blocks and wait <= 10 and (share == 1 or not fleet.migrates)
    return f"{share:.1%} of streams whole, longest wait {wait:.1f} s, {blocks} blocked", is_met


async def all_fail(fleet):
    def calls():
        return sum(
            engine.state["calls"] + engine.state["test_tokens"] + engine.state["answer_checks"]
            for engine in fleet.engines
        )

    for engine in fleet.engines:
        engine.inject(**CUDA_ERROR)
    before = calls()
    served = await fleet.load()
    requests = sum(len(served[kind]) for kind in KINDS if fleet.is_ours or kind != "n = 2")
    each = (calls() - before) / requests
    ejections, blocks = map(fleet.total, ("sidecar_ejections_total", "sidecar_blocked_requests"))
    seen = f"{each:.2f} calls a request, {ejections} ejected, {blocks} blocked"
    return seen, each <= 1.5 and not ejections and not blocks


async def one_answers_wrongly(fleet, answers, within_secs, **options):
    """The requests are greedy, since NaN ends an engine that samples."""

    async def seconds_until(is_reached, limit_secs):
        began = time.monotonic()
        while time.monotonic() < began + limit_secs:
            if await asyncio.to_thread(is_reached):
                return time.monotonic() - began
            await asyncio.sleep(0.2)
        return math.inf

    async def keep_asking():
        for token in cycle(range(10, 1000)):
            await fleet.ask([token], temperature=0, **options)

    def gets_requests():
        calls = sick.engine.state["calls"]
        time.sleep(0.5)
        return sick.engine.state["calls"] > calls

    sick = fleet.workers[0]
    load = asyncio.create_task(keep_asking())
    sick.engine.post("condition", answers=answers)
    out_secs = await seconds_until(lambda: not gets_requests(), 62)
    sick.engine.post("condition")
    back_secs = await seconds_until(gets_requests, 30)
    load.cancel()
    if out_secs == math.inf:
        return "it gets requests to the end", False
    others = fleet.total("sidecar_ejections_total") - 1
    seen = f"out after {out_secs:.0f} s, back {back_secs:.0f} s after its mend"
    return seen, out_secs <= within_secs and back_secs < math.inf and not others


def wrong(answers, within_secs=60, **options):
    return partial(one_answers_wrongly, answers=answers, within_secs=within_secs, **options)


long_ones_fail = partial(one_fails, min_prompt_tokens=LONG_PROMPT)
# Each with the size of its fleet.
FAULTS = {
    "One engine fails every request": (one_fails, 4),
    "The same, of two": (one_fails, 2),
    "One engine fails long prompts": (long_ones_fail, 4),
    "Long prompts, of two": (long_ones_fail, 2),
    "One engine is full, under KV routing": (one_is_full, 4),
    "One engine hangs": (one_hangs, 4),
    "A request ends any engine at once": (partial(a_request_kills, after_tokens=0), 4),
    "It does so in mid-answer": (partial(a_request_kills, after_tokens=5), 4),
    "A request fails every batch": (a_request_fails_batches, 4),
    "Two engines die by themselves": (two_die, 4),
    "Every engine fails": (all_fail, 4),
    "Wrong answers: NaN logits": (wrong("nan"), 4),
    "Wrong answers: NaN that a request shows": (wrong("nan", 5, logprobs=1), 4),
    "Wrong answers: one repeated token": (wrong("one_token"), 4),
    "Wrong answers: plausible tokens": (wrong("other_prompt"), 4),
}


def measure(title, sidecar, migration_limit, seconds):
    fault, size = FAULTS[title]
    is_ours = sidecar == "ours"
    program = OURS if is_ours else RUST
    variables = {} if is_ours else {"PYTHONPATH": runtime_folder(TESTED_VERSIONS[-1])}
    with (
        tempfile.TemporaryDirectory() as folder,
        Stack(Path(folder), DYN_GRACEFUL_SHUTDOWN_GRACE_PERIOD_SECS="5") as stack,
    ):
        stack.variables |= start_etcd(stack)
        by_cache = fault is one_is_full
        engine = {"step_ms": 10, "guided_backend": "xgrammar"}
        workers = [
            stack.worker("agg", program, variables=variables, **engine, **events)
            for events in (event_options(1) if by_cache else {} for _ in range(size))
        ]
        mode = "kv" if by_cache else "round-robin"
        frontend = stack.frontend(migration_limit=migration_limit, router_mode=mode)
        frontend.wait_for_workers([worker.engine for worker in workers])
        # Each engine loads xgrammar with its first constraint.
        for _ in range(2 * size):
            frontend.post(prompt=[10], max_tokens=1, **KINDS["JSON"])
        return uvloop.run(fault(Fleet(workers, frontend, is_ours, migration_limit > 0, seconds)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=20, help="how long each load lasts")
    parser.add_argument("--sidecars", nargs="+", choices=["ours", "Rust"], default=["ours", "Rust"])
    parser.add_argument(
        "--only", default="", metavar="TEXT", help="the faults with it in their names"
    )
    arguments = parser.parse_args()
    columns = list(product(arguments.sidecars, (0, 3)))
    runtime_folder(TESTED_VERSIONS[-1])
    print("| Fault |", *(f"{name}, migration limit {limit} |" for name, limit in columns))
    print("|---" * (1 + len(columns)) + "|")
    missed = []
    for title in (title for title in FAULTS if arguments.only in title):
        # So many streams in several fleets at once would measure the machine.
        with ThreadPoolExecutor(1 if FAULTS[title][0] is two_die else len(columns)) as fleets:
            runs = [fleets.submit(measure, title, *column, arguments.seconds) for column in columns]
        results = dict(zip(columns, (run.result() for run in runs), strict=True))
        print(f"| {title} |", *(f"{seen} |" for seen, _ in results.values()), flush=True)
        missed += [title for (name, _), (_, met) in results.items() if name == "ours" and not met]
    print(f"ours misses its target for: {'; '.join(dict.fromkeys(missed))}" if missed else "passed")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
