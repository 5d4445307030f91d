"""KV routing: the cache hit rate of chats, before and after a restart of every sidecar, and what
the relay costs."""

import asyncio
import random
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import msgspec
import uvloop
import zmq

from benchmarks.client import ask
from benchmarks.processes import cpu_seconds, descriptor_count, memory_mb
from sidecar.fake_engine import scripted_tokens
from sidecar.worker.kv_events.prompts import Layout, block_hashes, hash_numbers
from tests.support.kv import BLOCK, event_options, wait_subscribed
from tests.support.ports import free_port
from tests.support.stack import Stack, http
from tests.support.waiting import wait_until

WORKERS, RANKS, CHATS, AT_ONCE, TURNS = 4, 2, 96, 16, 6
SYSTEM_TOKENS, QUESTION_TOKENS, ANSWER_TOKENS = 128, 256, 32
# A replay that has long since lost the system prompt, as after a few minutes in production.
REPLAYED_BATCHES = 4
BLOCKS_PER_SECOND, BLOCKS_PER_EVENT, FLOOD_SECS = 100_000, 64, 10
OVERLOAD_BLOCKS_PER_SECOND, OVERLOAD_SECS = 640_000, 30
CHURN_BLOCKS, IDLE_SECS = 2000, 10
# For each number of ranks. Dynamo's buffers are full after 26.
CHURN_ROUNDS = {8: 500, 32: 500, 72: 100}
MAX_POINTS_LOST, MAX_MB_AT_32_RANKS = 5, 600


@contextmanager
def new_stack():
    with tempfile.TemporaryDirectory() as folder, Stack(Path(folder)) as stack:
        yield stack


async def chat(frontend, rng, room, usages):
    history = [15] * SYSTEM_TOKENS
    async with room:
        for turn in range(TURNS):
            history += [rng.randrange(10, 1000) for _ in range(QUESTION_TOKENS)]
            body = {"model": frontend.model, "prompt": history, "max_tokens": ANSWER_TOKENS}
            usages[turn].append((await ask(frontend.port, body)).events[0]["usage"])
            history = history + scripted_tokens(history, ANSWER_TOKENS)
            await asyncio.sleep(rng.uniform(0, 0.2))


def cached_share(usages):
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    return cached / sum(usage["prompt_tokens"] for usage in usages)


def hit_rates(frontend, label):
    """Prints those of all turns and of the second, and returns the latter."""
    usages = [[] for _ in range(TURNS)]

    async def chats():
        room = asyncio.Semaphore(AT_ONCE)
        seeds = (random.Random(f"{label} {number}") for number in range(CHATS))
        await asyncio.gather(*(chat(frontend, rng, room, usages) for rng in seeds))

    uvloop.run(chats())
    overall = cached_share([usage for turn in usages for usage in turn])
    second = cached_share(usages[1])
    print(f"{label}: {overall:.1%} of prompt tokens were cached; {second:.1%} in second turns")
    return second


def start_fleet(stack, router_mode):
    options = {"step_ms": 5, "kv_blocks": 1024, "kv_buffer_steps": REPLAYED_BATCHES}
    workers = [stack.worker(**options, **event_options(RANKS)) for _ in range(WORKERS)]
    frontend = stack.frontend(router_mode=router_mode)
    frontend.wait_for_workers([worker.engine for worker in workers])
    for worker in workers:
        wait_subscribed(worker.engine)
    return workers, frontend


def routing():
    with new_stack() as stack:
        hit_rates(start_fleet(stack, "round-robin")[1], "round robin")
    with new_stack() as stack:
        workers, frontend = start_fleet(stack, "kv")
        before = hit_rates(frontend, "KV routing")
        for worker in workers:
            worker.sidecar.signal()
            worker.sidecar.exit_code()
            worker.sidecar.start()
            worker.wait_for_state("serving")
        frontend.wait_for_workers([worker.engine for worker in workers])
        after = hit_rates(frontend, "KV routing after a rolling restart")
    return 100 * (before - after) <= MAX_POINTS_LOST


def chain(first_token, blocks):
    """The store of one prompt, and its removal."""
    tokens = [first_token] + [50_000] * (blocks * BLOCK - 1)
    hashes = hash_numbers(b"".join(block_hashes(tokens, BLOCK, None, Layout.CPP)))
    store = {"block_hashes": hashes, "token_ids": tokens, "block_size": BLOCK}
    removal = {"type": "BlockRemoved", "block_hashes": hashes[::-1]}
    return {"type": "BlockStored", "parent_block_hash": None, **store}, removal


@contextmanager
def relay_of(stack, ranks):
    """A worker, and the sockets from which it takes the events of each rank."""
    port = free_port(ranks)
    sidecar = {"kv_events_endpoint": f"tcp://127.0.0.1:{port}"}
    with zmq.Context() as context, ExitStack() as sockets:
        opened = [sockets.enter_context(context.socket(zmq.PUB)) for _ in range(ranks)]
        for rank, socket in enumerate(opened):
            socket.linger = 0
            socket.bind(f"tcp://127.0.0.1:{port + rank}")
        worker = stack.worker(dp_size=ranks, sidecar=sidecar)
        frontend = stack.frontend(router_mode="kv").wait_ready()
        wait_until(lambda: worker.metric("sidecar_kv_source_connected") == ranks, "the relays")
        yield worker, frontend, opened


def send(socket, number, payload):
    socket.send_multipart([b"", number.to_bytes(8, "big"), payload])


def stores_applied(frontend):
    lines = http.get(f"{frontend.url}/metrics").text.splitlines()
    wanted = "kv_cache_events_applied", 'event_type="stored"', 'status="ok"'
    return sum(float(line.split()[-1]) for line in lines if all(part in line for part in wanted))


def flood():
    """Each batch stores a chain, and removes the one from 1,000 batches ago."""
    count = BLOCKS_PER_SECOND * FLOOD_SECS // BLOCKS_PER_EVENT
    stores, removals = zip(*(chain(n, BLOCKS_PER_EVENT) for n in range(count)), strict=True)
    events = (
        [store, *removals[max(0, n - 1000) : max(0, n - 999)]] for n, store in enumerate(stores)
    )
    payloads = [msgspec.msgpack.encode([0.0, batch, 0]) for batch in events]
    with new_stack() as stack, relay_of(stack, 1) as (worker, frontend, (socket,)):
        cpu, began = cpu_seconds(worker.sidecar.popen.pid), time.monotonic()
        for number, payload in enumerate(payloads):
            time.sleep(max(0, began + number * FLOOD_SECS / count - time.monotonic()))
            send(socket, number, payload)
        wait_until(lambda: stores_applied(frontend) >= count, "the router to apply every store")
        seconds, cpu = time.monotonic() - began, cpu_seconds(worker.sidecar.popen.pid) - cpu
        blocks, gaps = (worker.metric(f"sidecar_kv_{n}_total") for n in ("stored_blocks", "gaps"))
        lag = worker.metric("sidecar_event_loop_lag_seconds_sum")
        lag /= worker.metric("sidecar_event_loop_lag_seconds_count")
    print(
        f"relay: {blocks:,.0f} blocks stored in {FLOOD_SECS} s, and nearly as many removed; "
        f"the router had all {seconds - FLOOD_SECS:.2f} s later; {gaps:.0f} gaps; "
        f"{cpu / seconds:.0%} of a core; mean loop lag {lag * 1000:.1f} ms"
    )
    return gaps == 0 and seconds < FLOOD_SECS * 1.05


def idle_cost(ranks):
    with new_stack() as stack:
        worker = stack.worker(**event_options(ranks))
        stack.frontend(router_mode="kv").wait_ready()
        wait_until(lambda: worker.metric("sidecar_kv_source_connected") == ranks, "the relays")
        pid = worker.sidecar.popen.pid
        cpu, counts = cpu_seconds(pid), []
        for _ in range(IDLE_SECS * 10):
            time.sleep(0.1)
            counts.append(descriptor_count(pid))
        print(
            f"{ranks} ranks, idle: {(cpu_seconds(pid) - cpu) / IDLE_SECS:.1%} of a core, "
            f"{memory_mb(pid):.0f} MB, {min(counts)} to {max(counts)} descriptors"
        )


def churn_cost(ranks, rounds):
    """Each rank stores and removes one long prompt over and over. Returns the peak memory."""
    payload = msgspec.msgpack.encode([0.0, chain(10, CHURN_BLOCKS)])
    with new_stack() as stack, relay_of(stack, ranks) as (worker, _, sockets):
        pid = worker.sidecar.popen.pid
        cpu = cpu_seconds(pid)
        for number in range(rounds):
            for socket in sockets:
                send(socket, number, payload)
            if number % 5 == 4:
                sent = ranks * (number + 1)
                wait_until(lambda sent=sent: worker.metric("sidecar_kv_batches_total") == sent)
        blocks = worker.metric("sidecar_kv_stored_blocks_total")
        peak = memory_mb(pid, "VmHWM")
        print(
            f"{ranks} ranks, {rounds} times {CHURN_BLOCKS} blocks each: at most {peak:.0f} MB, "
            f"{(cpu_seconds(pid) - cpu) / blocks * 1e6:.1f} µs for a block's store and removal"
        )
    return peak


def overload():
    """32 ranks send far more than can be relayed, and do not wait. Returns the peak memory."""
    payload = msgspec.msgpack.encode([0.0, chain(10, CHURN_BLOCKS)])
    with new_stack() as stack, relay_of(stack, 32) as (worker, _, sockets):
        began = time.monotonic()
        per_second = OVERLOAD_BLOCKS_PER_SECOND / CHURN_BLOCKS / len(sockets)
        for number in range(int(OVERLOAD_SECS * per_second)):
            time.sleep(max(0, began + number / per_second - time.monotonic()))
            for socket in sockets:
                send(socket, number, payload)
        peak = memory_mb(worker.sidecar.popen.pid, "VmHWM")
        relayed = worker.metric("sidecar_kv_stored_blocks_total") / OVERLOAD_SECS
    print(
        f"32 ranks, {OVERLOAD_BLOCKS_PER_SECOND:,} blocks a second for {OVERLOAD_SECS} s, of which "
        f"{relayed:,.0f} were relayed: at most {peak:.0f} MB"
    )
    return peak


def main():
    sys.stdout.reconfigure(line_buffering=True)
    met = [routing(), flood(), overload() < 1024]
    for ranks, rounds in CHURN_ROUNDS.items():
        idle_cost(ranks)
        peak = churn_cost(ranks, rounds)
        met.append(ranks != 32 or peak < MAX_MB_AT_32_RANKS)
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
