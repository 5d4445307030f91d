"""The cache hit rate of multi-turn chats under each router, and how fast the relay can go."""

import asyncio
import random
import sys
import tempfile
import time
from pathlib import Path

import msgspec
import uvloop
import zmq

from benchmarks.client import ask
from benchmarks.processes import cpu_seconds
from sidecar.fake_engine import scripted_tokens
from tests.support.kv import BLOCK, event_options, wait_subscribed
from tests.support.ports import free_port
from tests.support.stack import Stack, http
from tests.support.waiting import wait_until

WORKERS, RANKS, CHATS, AT_ONCE, TURNS = 4, 2, 96, 16, 6
SYSTEM_TOKENS, QUESTION_TOKENS, ANSWER_TOKENS = 128, 256, 32
BLOCKS_PER_SECOND, BLOCKS_PER_EVENT, FLOOD_SECS = 100_000, 64, 10


async def chat(frontend, rng, room, usages):
    history = [15] * SYSTEM_TOKENS
    async with room:
        for _ in range(TURNS):
            history += [rng.randrange(10, 1000) for _ in range(QUESTION_TOKENS)]
            body = {"model": frontend.model, "prompt": history, "max_tokens": ANSWER_TOKENS}
            usages.append((await ask(frontend.port, body)).events[0]["usage"])
            history = history + scripted_tokens(history, ANSWER_TOKENS)
            await asyncio.sleep(rng.uniform(0, 0.2))


def hit_rate(stack, router_mode):
    workers = [
        stack.worker(step_ms=5, kv_blocks=1024, **event_options(RANKS)) for _ in range(WORKERS)
    ]
    frontend = stack.frontend(router_mode=router_mode)
    frontend.wait_for_workers([worker.engine for worker in workers])
    for worker in workers:
        wait_subscribed(worker.engine)
    usages = []

    async def chats():
        room = asyncio.Semaphore(AT_ONCE)
        await asyncio.gather(
            *(chat(frontend, random.Random(n), room, usages) for n in range(CHATS))
        )

    uvloop.run(chats())
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    return cached / sum(usage["prompt_tokens"] for usage in usages)


def batch(number):
    """One stored chain, and the removal of the chain from 1,000 batches ago."""

    def hashes(of):
        return list(range(of * BLOCKS_PER_EVENT + 2**40, (of + 1) * BLOCKS_PER_EVENT + 2**40))

    tokens = [number] + [50_000] * (BLOCKS_PER_EVENT * BLOCK - 1)
    store = {"block_hashes": hashes(number), "token_ids": tokens, "block_size": BLOCK}
    events = [{"type": "BlockStored", "parent_block_hash": None, **store}]
    if number >= 1000:
        events.append({"type": "BlockRemoved", "block_hashes": hashes(number - 1000)[::-1]})
    return [b"", number.to_bytes(8, "big"), msgspec.msgpack.encode([time.time(), events, 0])]


def stores_applied(frontend):
    lines = http.get(f"{frontend.url}/metrics").text.splitlines()
    wanted = "kv_cache_events_applied", 'event_type="stored"', 'status="ok"'
    return sum(float(line.split()[-1]) for line in lines if all(part in line for part in wanted))


def flood(stack):
    address, count = (
        f"tcp://127.0.0.1:{free_port()}",
        BLOCKS_PER_SECOND * FLOOD_SECS // BLOCKS_PER_EVENT,
    )
    batches = [batch(number) for number in range(count)]
    worker = stack.worker(generation="A", sidecar={"kv_events_endpoint": address})
    frontend = stack.frontend(router_mode="kv").wait_ready()
    with zmq.Context() as context, context.socket(zmq.XPUB) as socket:
        socket.bind(address)
        socket.recv()
        wait_until(lambda: worker.metric("sidecar_kv_source_connected"), "the relay")
        cpu, began = cpu_seconds(worker.sidecar.popen.pid), time.monotonic()
        for number, frames in enumerate(batches):
            time.sleep(max(0, began + number * FLOOD_SECS / count - time.monotonic()))
            socket.send_multipart(frames)
        wait_until(lambda: stores_applied(frontend) >= count, "the router to apply every store")
        seconds, cpu = time.monotonic() - began, cpu_seconds(worker.sidecar.popen.pid) - cpu
    blocks, gaps = (worker.metric(f"sidecar_kv_{name}_total") for name in ("stored_blocks", "gaps"))
    lag = worker.metric("sidecar_event_loop_lag_seconds_sum")
    lag /= worker.metric("sidecar_event_loop_lag_seconds_count")
    print(
        f"relay: {blocks:,.0f} blocks stored in {FLOOD_SECS} s, and nearly as many removed; "
        f"the router had all {seconds - FLOOD_SECS:.2f} s later; {gaps:.0f} gaps; "
        f"{cpu / seconds:.0%} of a core; mean loop lag {lag * 1000:.1f} ms"
    )
    return gaps == 0 and seconds < FLOOD_SECS * 1.05


def main():
    for mode in ("round-robin", "kv"):
        with tempfile.TemporaryDirectory() as folder, Stack(Path(folder)) as stack:
            print(f"{mode}: {hit_rate(stack, mode):.1%} of prompt tokens were cached", flush=True)
    with tempfile.TemporaryDirectory() as folder, Stack(Path(folder)) as stack:
        return not flood(stack)


if __name__ == "__main__":
    sys.exit(main())
