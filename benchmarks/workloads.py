"""What `make bench` asks of one sidecar. Each workload returns its figures by name."""

import asyncio
import random
import time
from dataclasses import dataclass
from itertools import pairwise
from statistics import median, quantiles

from benchmarks import free_engine
from benchmarks.client import ask, encoded, send
from benchmarks.processes import cpu_seconds, memory_mb, reset_peak_memory
from sidecar.fake_engine import scripted_tokens
from tests.support.stack import Engine, Frontend, words

STREAMS, PROMPT_TOKENS, STEP_MS = 128, 512, 20
BURST_STREAMS = 2048
# Tokens a message, streams, tokens a stream, and milliseconds a step.
CEILINGS = ((1, 1024, 500, 1), (4, 1024, 1200, 2), (20, 1024, 3000, 5))
PACED_BATCHES = ((4, 256, 800, 40), (20, 512, 1600, 100))
LONG_PROMPTS = (1000, 10_000, 100_000)


@dataclass
class Bench:
    frontend: Frontend
    # None where the workload runs on the engine that costs nothing.
    engine: Engine | None
    sidecar_pid: int
    rng: random.Random

    def prompt(self, length=PROMPT_TOKENS):
        return self.rng.choices(range(10, 1000), k=length)

    async def streams(self, prompts, tokens, spread_secs=0.0, **options):
        """The replies, and the seconds and sidecar CPU that they took."""

        async def one(prompt, delay):
            await asyncio.sleep(delay)
            body = {"model": self.frontend.model, "prompt": prompt, "max_tokens": tokens}
            return await ask(self.frontend.port, {**body, "stream": True, **options})

        delays = (spread_secs * n / len(prompts) for n in range(len(prompts)))
        cpu, began = cpu_seconds(self.sidecar_pid), time.perf_counter()
        replies = await asyncio.gather(*map(one, prompts, delays))
        return replies, time.perf_counter() - began, cpu_seconds(self.sidecar_pid) - cpu

    async def whole_streams(self, prompts, tokens, **options):
        replies, seconds, cpu = await self.streams(prompts, tokens, **options)
        if wrong := count_wrong(replies, prompts, tokens):
            raise AssertionError(f"{wrong} of {len(prompts)} answers lack tokens")
        return replies, seconds, cpu


def count_wrong(replies, prompts, tokens):
    expected = ((words(scripted_tokens(prompt, tokens)), "length") for prompt in prompts)
    return sum(reply.answer != answer for reply, answer in zip(replies, expected, strict=True))


async def warm_up(bench):
    if bench.engine is None:
        await _free_streams(bench, STREAMS, 40, 1, 0)
        return
    bench.engine.post("pace", step_ms=0)
    await bench.whole_streams([bench.prompt() for _ in range(STREAMS)], 40)


async def _paced(bench, tokens, **options):
    bench.engine.post("pace", step_ms=STEP_MS)
    prompts = [bench.prompt() for _ in range(STREAMS)]
    replies, _, cpu = await bench.whole_streams(prompts, tokens, spread_secs=0.5, **options)
    return replies, cpu / (STREAMS * tokens) * 1e6


async def paced(bench):
    others = bench.engine.popen.pid, bench.frontend.popen.pid
    before = sum(map(cpu_seconds, others))
    replies, microseconds = await _paced(bench, 400)
    of_others = (sum(map(cpu_seconds, others)) - before) / (STREAMS * 400) * 1e6
    waits = [later - earlier for r in replies for earlier, later in pairwise(r.token_times)]
    return {
        "cpu_per_token": microseconds,
        "cpu_per_token_stack": microseconds + of_others,
        "inter_token_p99": quantiles(waits, n=100)[-1] * 1000,
    }


async def logprobs(bench):
    return {"cpu_per_token_logprobs": (await _paced(bench, 200, logprobs=5))[1]}


async def unpaced(bench):
    bench.engine.post("pace", step_ms=0)
    _, seconds, cpu = await bench.whole_streams([bench.prompt() for _ in range(STREAMS)], 600)
    tokens = STREAMS * 600
    return {"tokens_per_second": tokens / seconds, "cpu_per_token_unpaced": cpu / tokens * 1e6}


async def _free_streams(bench, streams, tokens, at_once, step_ms):
    """Tokens a second, the sidecar's CPU for each, and how many a client gets at once."""
    replies, seconds, cpu = await bench.streams([[at_once, step_ms]] * streams, tokens)
    word = f"w{free_engine.TOKEN}".encode()
    if wrong := sum(reply.raw.count(word) != tokens for reply in replies):
        raise AssertionError(f"{wrong} of {streams} answers lack tokens")
    events = sum(reply.raw.count(b'"text":"') for reply in replies)
    total = streams * tokens
    return total / seconds, cpu / total * 1e6, total / events


async def ceiling(bench):
    figures = {}
    for at_once, streams, tokens, step_ms in CEILINGS:
        rate, cpu, together = await _free_streams(bench, streams, tokens, at_once, step_ms)
        if rate > streams * at_once / step_ms * 1000 / 2:
            raise AssertionError("the engine's pace may be the limit here; shorten its steps")
        figures |= {f"ceiling_{at_once}": rate, f"ceiling_cpu_{at_once}": cpu}
        figures[f"ceiling_event_{at_once}"] = together
    return figures


async def batched(bench):
    """Paced, with several tokens a message, as under speculation or a stream_interval."""
    figures = {}
    for at_once, streams, tokens, step_ms in PACED_BATCHES:
        _, cpu, _ = await _free_streams(bench, streams, tokens, at_once, step_ms)
        figures[f"cpu_per_token_{at_once}"] = cpu
    return figures


async def requests(bench):
    """One token each, from 16 clients."""
    figures = {}
    for length, count in ((64, 200), (8000, 60)):
        body = {"model": bench.frontend.model, "max_tokens": 1, "stream": True}
        body["prompt"] = [1, 0, *bench.prompt(length - 2)]
        exchange = encoded("completions", body)

        async def client(exchange=exchange, count=count):
            return [(await send(bench.frontend.port, exchange)).answer for _ in range(count)]

        cpu = cpu_seconds(bench.sidecar_pid)
        answers = await asyncio.gather(*(client() for _ in range(16)))
        cpu = cpu_seconds(bench.sidecar_pid) - cpu
        if {answer for some in answers for answer in some} != {(f"w{free_engine.TOKEN}", "length")}:
            raise AssertionError("an answer is wrong")
        figures[f"cpu_per_request_{length}"] = cpu / (16 * count) * 1e6
    return figures


async def _first_token_ms(bench, length, count):
    bench.engine.post("pace", step_ms=0)
    replies, cpu = [], 0
    for _ in range(count):
        (reply,), _, spent = await bench.whole_streams([bench.prompt(length)], 1)
        replies.append(reply)
        cpu += spent
    return median(r.token_times[0] - r.started for r in replies) * 1000, cpu / count * 1000


async def one_at_a_time(bench):
    return {"first_token_p50": (await _first_token_ms(bench, PROMPT_TOKENS, 300))[0]}


async def burst(bench):
    """The engine makes no token until every stream is open. One that never is counts as refused."""
    bench.engine.post("pace", step_ms=0)
    prompts = [bench.prompt() for _ in range(BURST_STREAMS)]
    reset_peak_memory(bench.sidecar_pid)
    bench.engine.post("condition", wedged=True)
    asking, deadline = asyncio.create_task(bench.streams(prompts, 8)), time.monotonic() + 30
    while True:
        await asyncio.sleep(0.5)
        open_at_once = (await asyncio.to_thread(bench.engine.get, "state"))["open_requests"]
        if open_at_once == BURST_STREAMS or time.monotonic() > deadline:
            break
    bench.engine.post("condition")
    replies, _, _ = await asking
    refused = max(count_wrong(replies, prompts, 8), BURST_STREAMS - open_at_once)
    return {"burst_refused": refused, "burst_memory": memory_mb(bench.sidecar_pid, "VmHWM")}


async def long_prompts(bench):
    figures = {}
    for length in LONG_PROMPTS:
        before = reset_peak_memory(bench.sidecar_pid)
        first_token, cpu = await _first_token_ms(bench, length, 10)
        figures[f"first_token_{length}"], figures[f"cpu_{length}"] = first_token, cpu
        figures[f"memory_{length}"] = max(0, memory_mb(bench.sidecar_pid, "VmHWM") - before)
    # Less than half a megabyte can come out of memory that the process already holds.
    for key, floor in (("first_token", 0), ("cpu", 0), ("memory", 0.5)):
        sizes = [max(figures[f"{key}_{length}"], floor) for length in LONG_PROMPTS]
        figures[f"{key}_growth"] = max(larger / smaller for smaller, larger in pairwise(sizes))
    return figures


WORKLOADS = {
    workload.__name__: workload
    for workload in (
        one_at_a_time,
        long_prompts,
        paced,
        logprobs,
        unpaced,
        burst,
        ceiling,
        batched,
        requests,
    )
}
ON_FREE_ENGINE = ("ceiling", "batched", "requests")
