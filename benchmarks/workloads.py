"""What `make bench` asks of one sidecar. Each workload returns its figures by name."""

import asyncio
import gc
import random
import time
from dataclasses import dataclass
from itertools import pairwise
from statistics import median, quantiles
from typing import NamedTuple

from benchmarks import free_engine
from benchmarks.client import ask, encoded, send
from benchmarks.processes import cpu_seconds, memory_mb, reset_peak_memory
from sidecar.fake_engine import scripted_tokens
from tests.support.stack import Engine, Frontend, words

STREAMS, PROMPT_TOKENS, STEP_MS = 128, 512, 20
BURST_STREAMS = 2048
# Tokens a message, streams, tokens a stream, and milliseconds a step.
CEILINGS = ((1, 1024, 500, 1), (20, 1024, 3000, 5))
# As under speculation or a stream_interval.
PACED_BATCH = (20, 512, 1600, 100)
# Of the rival's ceiling, in percent.
LOADS = (50, 90)
AGENT_TOKENS, AGENT_TOOLS, AGENT_TURNS = 100_000, 50, 12
LONG_PROMPTS = (1000, 10_000, 100_000)


class Cpu(NamedTuple):
    sidecar: float
    frontend: float

    def since(self, earlier):
        return Cpu(self.sidecar - earlier.sidecar, self.frontend - earlier.frontend)

    def figures(self, key, count):
        """In microseconds for each of `count`."""
        return {key: self.sidecar / count * 1e6, f"{key}_both": sum(self) / count * 1e6}


@dataclass
class Bench:
    frontend: Frontend
    # None where the workload runs on the engine that costs nothing.
    engine: Engine | None
    sidecar_pid: int
    rng: random.Random
    # In tokens a second at one a message, once that has been measured.
    rivals_ceiling: float | None = None

    def cpu(self):
        return Cpu(cpu_seconds(self.sidecar_pid), cpu_seconds(self.frontend.popen.pid))

    def prompt(self, length=PROMPT_TOKENS):
        return self.rng.choices(range(10, 1000), k=length)

    async def streams(self, prompts, tokens, spread_secs=0.0, **options):
        """The replies, and the seconds and the CPU that they took."""

        async def one(prompt, delay):
            await asyncio.sleep(delay)
            body = {"model": self.frontend.model, "prompt": prompt, "max_tokens": tokens}
            return await ask(self.frontend.port, {**body, "stream": True, **options})

        delays = (spread_secs * n / len(prompts) for n in range(len(prompts)))
        # A full collection stops this client for 100 ms, which would pass for a gap in each stream.
        gc.disable()
        try:
            cpu, began = self.cpu(), time.perf_counter()
            replies = await asyncio.gather(*map(one, prompts, delays))
            return replies, time.perf_counter() - began, self.cpu().since(cpu)
        finally:
            gc.enable()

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
        await _free_streams(bench, 1, STREAMS, 40, 0)
        return
    bench.engine.post("pace", step_ms=0)
    await bench.whole_streams([bench.prompt() for _ in range(STREAMS)], 40)


async def _paced(bench, tokens, **options):
    bench.engine.post("pace", step_ms=STEP_MS)
    prompts = [bench.prompt() for _ in range(STREAMS)]
    replies, _, cpu = await bench.whole_streams(prompts, tokens, spread_secs=0.5, **options)
    return replies, cpu


def _inter_token_p99(replies):
    waits = [later - earlier for r in replies for earlier, later in pairwise(r.token_times)]
    return quantiles(waits, n=100)[-1] * 1000


async def paced(bench):
    replies, cpu = await _paced(bench, 400)
    return cpu.figures("cpu_per_token", STREAMS * 400) | {
        "inter_token_p99": _inter_token_p99(replies)
    }


async def logprobs(bench):
    _, cpu = await _paced(bench, 200, logprobs=5)
    return cpu.figures("cpu_per_token_logprobs", STREAMS * 200)


async def _free_streams(bench, at_once, streams, tokens, step_ms, spread_secs=0.0):
    replies, seconds, cpu = await bench.streams([[at_once, step_ms]] * streams, tokens, spread_secs)
    word = f"w{free_engine.TOKEN}".encode()
    if wrong := sum(reply.raw.count(word) != tokens for reply in replies):
        raise AssertionError(f"{wrong} of {streams} answers lack tokens")
    return replies, seconds, cpu


async def ceiling(bench):
    figures = {}
    for at_once, streams, tokens, step_ms in CEILINGS:
        replies, seconds, _ = await _free_streams(bench, at_once, streams, tokens, step_ms)
        if (rate := streams * tokens / seconds) > streams * at_once / step_ms * 1000 / 2:
            raise AssertionError("the engine's pace may be the limit here; shorten its steps")
        events = sum(reply.raw.count(b'"text":"') for reply in replies)
        figures |= {
            f"ceiling_{at_once}": rate,
            f"ceiling_event_{at_once}": streams * tokens / events,
        }
    return figures


async def batched(bench):
    at_once, streams, tokens, _ = PACED_BATCH
    _, _, cpu = await _free_streams(bench, *PACED_BATCH)
    return cpu.figures(f"cpu_per_token_{at_once}", streams * tokens)


async def loaded(bench):
    """Streams of 50 tokens a second, which begin within 2 s and last 5 s."""
    figures = {}
    for percent in LOADS:
        streams = round(bench.rivals_ceiling * percent / 100 * STEP_MS / 1000)
        replies, _, _ = await _free_streams(bench, 1, streams, 250, STEP_MS, 2)
        first = median(reply.token_times[0] - reply.started for reply in replies)
        figures[f"first_token_at_{percent}"] = first * 1000
        figures[f"inter_token_p99_at_{percent}"] = _inter_token_p99(replies)
    return figures


def _agents_tool(number):
    kinds = ("string", "integer", "boolean", "string", "number", "string")
    named = {
        f"{kind}_{place}": {"type": kind, "description": "What it is for. " * 4}
        for place, kind in enumerate(kinds)
    }
    parameters = {"type": "object", "properties": named, "required": list(named)[:2]}
    function = {
        "name": f"tool_{number}",
        "description": "Does a thing. " * 10,
        "parameters": parameters,
    }
    return {"type": "function", "function": function}


async def agent(bench):
    """Turns of a long chat with many tools and a forced call, beside plain streams."""
    chat = {"model": bench.frontend.model, "max_tokens": 1, "stream": True}
    chat |= {"tools": list(map(_agents_tool, range(AGENT_TOOLS))), "tool_choice": "required"}
    messages = [{"role": "user", "content": words(bench.prompt(AGENT_TOKENS))}]
    turns = []
    for _ in range(AGENT_TURNS):
        messages.append({"role": "user", "content": words(bench.prompt(1000))})
        turns.append(encoded("chat/completions", chat | {"messages": messages}))

    async def converse():
        seconds = []
        for turn in turns:
            await asyncio.sleep(0.25)
            reply = await send(bench.frontend.port, turn)
            if reply.status != 200:
                raise AssertionError(f"an agent's turn has failed: {reply.raw[:500]}")
            seconds.append(reply.reads[-1][0] - reply.started)
        return median(seconds) * 1000

    plain = _free_streams(bench, 1, STREAMS, 250, STEP_MS)
    (replies, _, _), turn_ms = await asyncio.gather(plain, converse())
    return {"inter_token_p99_agent": _inter_token_p99(replies), "agent_turn": turn_ms}


async def requests(bench):
    """One token each, from 16 clients."""
    figures = {}
    for length, count in ((64, 200), (8000, 60)):
        body = {"model": bench.frontend.model, "max_tokens": 1, "stream": True}
        body["prompt"] = [1, 0, *bench.prompt(length - 2)]
        exchange = encoded("completions", body)

        async def client(exchange=exchange, count=count):
            return [(await send(bench.frontend.port, exchange)).answer for _ in range(count)]

        before = bench.cpu()
        answers = await asyncio.gather(*(client() for _ in range(16)))
        cpu = bench.cpu().since(before)
        if {answer for some in answers for answer in some} != {(f"w{free_engine.TOKEN}", "length")}:
            raise AssertionError("an answer is wrong")
        figures |= cpu.figures(f"cpu_per_request_{length}", 16 * count)
    return figures


async def _first_token_ms(bench, length, count):
    bench.engine.post("pace", step_ms=0)
    replies, cpu = [], 0
    for _ in range(count):
        (reply,), _, spent = await bench.whole_streams([bench.prompt(length)], 1)
        replies.append(reply)
        cpu += spent.sidecar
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
        burst,
        ceiling,
        loaded,
        agent,
        batched,
        requests,
    )
}
ON_FREE_ENGINE = ("ceiling", "loaded", "agent", "batched", "requests")
WITH_FLOOR = ("batched", "requests")
