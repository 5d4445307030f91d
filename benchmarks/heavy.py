"""What one heavy request costs the others: a light stream's longest gap, and the peak memory."""

import asyncio
import math
import os
import socket
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path

import uvloop

from benchmarks.client import IMAGE_CHAT, Exchange, encoded, send
from benchmarks.processes import cpu_seconds, memory_mb, reset_peak_memory
from tests.support.ports import free_port
from tests.support.stack import Stack, status_of

STEP_MS = 10
# For the engine that costs nothing: one token a message.
START = [1, STEP_MS]
# Clients that stop reading start a few at a time, since filling their buffers takes CPU.
STALL_AT_ONCE = 8
ABANDONED, MAX_GROWTH_MB = 480, 200
SCORES = {"nvext": {"extra_fields": ["prompt_logprobs"]}}


def scoring(tokens, top_n):
    return {"prompt": START + [10] * (tokens - 2), "prompt_logprobs": top_n, **SCORES}


def choices(count):
    return {"guided_choice": [f"label {number}" for number in range(count)]}


def enum(count):
    return {"guided_json": {"enum": list(range(count))}}


def tools(count):
    def closed(names, rule):
        return {"type": "object", "properties": dict.fromkeys(names, rule), "required": names}

    arguments = closed(list("abcdefgh"), {"type": "string", "description": "What it is for."})
    return {"guided_json": closed([f"tool_{number}" for number in range(count)], arguments)}


STALLED = {"prompt": [20, STEP_MS], "max_tokens": 500_000, "logprobs": 5, "stream": True}
# Each with its body, how many are sent at once, and its targets: the gap in ms, the memory in MB.
CASES = {
    "Nothing heavy": (dict, 1, None, None),
    "A prompt of 100,000 tokens": (lambda: {"prompt": START + [500] * 100_000}, 1, None, None),
    "A prompt of a million": (lambda: {"prompt": START + [500] * 10**6}, 1, None, None),
    "A new schema as large as 128 tools": (lambda: tools(128), 1, None, None),
    "Prompt logprobs: 8,000 tokens, 5 candidates": (lambda: scoring(8000, 5), 1, 50, None),
    "Prompt logprobs: 80,000 tokens, 5 candidates": (lambda: scoring(80_000, 5), 1, None, None),
    "Prompt logprobs: 32,000 tokens, 20 candidates": (lambda: scoring(32_000, 20), 1, None, None),
    "Sixteen of those at once": (lambda: scoring(32_000, 20), 16, None, 1024),
    "30 of 1,500 tokens, 5 candidates": (lambda: scoring(1500, 5), 30, None, None),
    "300 of those": (lambda: scoring(1500, 5), 300, None, None),
    "1,000 choices": (lambda: choices(1000), 1, None, None),
    "5,000 choices": (lambda: choices(5000), 1, None, None),
    "A million choices": (lambda: choices(10**6), 1, None, None),
    "A schema with 5,000 enum values": (lambda: enum(5000), 1, None, None),
    "With 100,000": (lambda: enum(100_000), 1, None, None),
    "With 5 million": (lambda: enum(5 * 10**6), 1, None, None),
    "16 clients that stop reading": (lambda: STALLED, 16, None, None),
    "160 such clients": (lambda: STALLED, 160, None, 1024),
}


async def _stall(port, request, count, sidecar_pid):
    async def until_idle():
        used = math.inf
        while used > 0.03:
            before = cpu_seconds(sidecar_pid)
            await asyncio.sleep(0.25)
            used = cpu_seconds(sidecar_pid) - before

    with ExitStack() as clients:
        for number in range(1, count + 1):
            clients.enter_context(socket.create_connection(("127.0.0.1", port))).sendall(request)
            if number % STALL_AT_ONCE == 0:
                await asyncio.wait_for(until_idle(), 120)
    return ["unread"] * count


async def _status(port, request):
    return (await send(port, request)).status


async def _measure(light, heavy, sidecar_pid, probe_url, body, count):
    """Each kind of client has its own frontend, so that a gap is the sidecar's."""
    usual = {"model": light.model, "prompt": START, "max_tokens": 1}
    request = encoded("completions", usual | body)
    stream = Exchange(encoded("completions", usual | {"max_tokens": 100_000, "stream": True}))
    await asyncio.get_running_loop().create_connection(lambda: stream, "127.0.0.1", light.port)
    await asyncio.sleep(0.5)
    began = time.perf_counter()
    if body is STALLED:
        asking = asyncio.ensure_future(_stall(heavy.port, request, count, sidecar_pid))
    else:
        asking = asyncio.gather(*(_status(heavy.port, request) for _ in range(count)))
    probes = Counter()
    while not asking.done() or time.perf_counter() < began + 1:
        probes[await asyncio.to_thread(status_of, probe_url)] += 1
        await asyncio.sleep(0.1)
    stream.transport.abort()
    gap = max(later - earlier for earlier, later in pairwise(stream.token_times) if later > began)
    return gap * 1000, Counter(asking.result()), probes.total() - probes[200]


async def _abandon(port, request):
    async def client():
        for _ in range(ABANDONED // 4):
            await send(port, request, 0.3)

    await asyncio.gather(*(client() for _ in range(4)))


def abandoned_images():
    """Clients, four at a time, send 3 MB and leave before the first token. Returns the growth."""
    with tempfile.TemporaryDirectory() as folder, Stack(Path(folder)) as stack:
        worker = stack.worker(sidecar={"enable_multimodal": True}, modalities="image")
        frontend = stack.frontend().wait_ready()
        worker.engine.inject("stall", times=ABANDONED, seconds=1)
        before = reset_peak_memory(pid := worker.sidecar.popen.pid)
        body = {"model": frontend.model, "messages": IMAGE_CHAT}
        uvloop.run(_abandon(frontend.port, encoded("chat/completions", body)))
        count = worker.metric("sidecar_requests_total", outcome="cancelled")
        peak = memory_mb(pid, "VmHWM")
    print(f"| {count:.0f} images of 3 MB, abandoned four at a time | | | {peak:.0f} | |")
    return peak - before


def main():
    missed = False
    print("| Request | Status | Longest gap, ms | Peak memory, MB | Failed probes |")
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder, Stack(Path(folder)) as stack:
        port, probe_port = free_port(), free_port()
        engine = [sys.executable, "-m", "benchmarks.free_engine", port, stack.model]
        stack.run("free-engine", engine, PYTHONPATH=os.getcwd())
        frontends = [stack.frontend({"DYN_TOKEN_IDS_AS_BYTES": "1"}) for _ in range(2)]
        for name, (make_body, count, most_ms, most_mb) in CASES.items():
            sidecar = stack.sidecar(f"127.0.0.1:{port}", probe_port=probe_port)
            for frontend in frontends:
                frontend.wait_ready()
            reset_peak_memory(sidecar.popen.pid)
            url = f"http://127.0.0.1:{probe_port}/ready"
            measuring = _measure(*frontends, sidecar.popen.pid, url, make_body(), count)
            gap, statuses, failed = uvloop.run(measuring)
            peak = memory_mb(sidecar.popen.pid, "VmHWM")
            sidecar.signal()
            sidecar.exit_code()
            shown = ", ".join(
                f"{n} x {s}" if count > 1 else str(s) for s, n in sorted(statuses.items())
            )
            print(f"| {name} | {shown} | {gap:.0f} | {peak:.0f} | {failed} |", flush=True)
            missed |= bool(failed or gap > (most_ms or gap) or peak > (most_mb or peak))
    return abandoned_images() > MAX_GROWTH_MB or missed


if __name__ == "__main__":
    sys.exit(main())
