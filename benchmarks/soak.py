"""A seeded mix of good requests, bad ones, disconnects and faults, with every answer checked.

Three aggregated workers serve one model, and one prefill and two decode workers another. Faults
strike the first aggregated and the first decode engine, and one request fails batches on any. The
second aggregated worker has its connections go silent, and the third loses its lease and at times
answers wrongly. The second aggregated and the second decode worker reach their engines and etcd
over paths with delay and loss. A lone worker of a third model takes bursts, and large requests
whose clients leave.

It fails on any answer that is not the scripted one, unless an engine answers wrongly just then. It
fails on anything left in an engine, and on growth of memory, descriptors, threads or tasks after
the warm-up. It also fails if a worker is ready and answers nothing for long, or if a healthy one is
withdrawn. A handoff may be left to the timeout only if the frontend has dropped its prefill call.
The worker with the bursts may grow more, since the allocators keep freed memory in pieces.
"""

import argparse
import asyncio
import math
import random
import re
import resource
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import uvloop

from benchmarks.client import IMAGE_CHAT, ask
from benchmarks.processes import descriptor_count, memory_mb, thread_count
from benchmarks.reachability import Reachability
from sidecar.fake_engine import scripted_tokens
from sidecar.worker.health.runtime_monitor import TRIM_SECS
from tests.support.ports import free_port
from tests.support.proxy import Proxy
from tests.support.services import revoke_lease, start_etcd
from tests.support.stack import Stack, words
from tests.support.waiting import wait_until

CLIENTS = 64
# The engine's gRPC library sheds calls once about 1,000 wait for it.
BURST = 3000
# What a burst leaves with the allocator differs by this much from one to the next.
BURST_MB = 64
MODELS = {"agg": "whole", "prefill": "split", "decode": "split", "lone": "lone"}
WORKERS = ("agg 1", "agg 2", "agg 3", "prefill 1", "decode 1", "decode 2", "lone 1")
ENGINE_FAULTS = ("kills", "freezes", "wedges", "crashes")
MAX_GROWTH = {"MB": 8, "tasks": 2, "descriptors": 4, "threads": 2}
BEHIND_PROXIES = ("agg 2", "decode 2")
ABANDONED = 40
# No answer has this token, or an innocent request would bring it when it migrates.
POISON = 8
# The frontend avoids a worker for 5 s after its engine was down, and we sample twice a second.
MAX_UNREACHABLE_SECS = 6.5
STREAM_FAULTS = [
    {"kind": "cut"},
    {"kind": "abort"},
    {"kind": "status", "code": "UNAVAILABLE"},
    {"kind": "error", "code": "OVERLOADED"},
    {"kind": "error", "retryable": True},
    {"kind": "stall", "seconds": 0.2},
    {"kind": "logprob", "value": "nan"},
]
# None is guided: the frontend does not migrate those, so a fault would turn their 400 into a 503.
BAD_OPTIONS = [
    {"min_tokens": 4096, "max_tokens": None},
    {"nvext": {"max_thinking_tokens": 1}},
    {"prompt_logprobs": 101},
    {"allowed_token_ids": [10]},
]


class Soak:
    def __init__(self, stack, seed):
        self.seed, self.counts, self.wrong = seed, Counter(), []
        self.stack, self.workers, self.slowest = stack, {}, {}
        stack.variables.update(start_etcd(stack))
        self.to_etcd = Proxy(urlsplit(stack.variables["ETCD_ENDPOINTS"]).port)
        self.to_engines = {}
        self.damaged_until = 0
        for name in WORKERS:
            kind = name.split()[0]
            sidecar = {
                "namespace": MODELS[kind],
                "served_model_name": MODELS[kind],
                "block_secs": 30,
            }
            engine = {"step_ms": 2, "kv_blocks": 8192}
            if name == "agg 1":
                sidecar |= {
                    "engine_freeze_timeout_secs": 3,
                    "engine_progress_timeout_secs": 3.5,
                    "engine_stall_secs": 1.5,
                }
            if name == "agg 3":
                sidecar["answer_check_secs"] = 5
            variables = {}
            if name in BEHIND_PROXIES:
                engine["port"] = free_port()
                self.to_engines[name] = Proxy(engine["port"])
                sidecar["grpc_endpoint"] = self.to_engines[name].address
                variables["ETCD_ENDPOINTS"] = f"http://{self.to_etcd.address}"
            if kind == "lone":
                sidecar["enable_multimodal"] = True
                engine["modalities"] = "image"
            role = "agg" if kind == "lone" else kind
            self.workers[name] = stack.worker(role, sidecar=sidecar, variables=variables, **engine)
        self.proxy = self.to_engines["agg 2"]
        self.frontend = stack.frontend(migration_limit=8)
        for model in set(MODELS.values()):
            self.frontend.model = model
            names = [name for name in WORKERS if MODELS[name.split()[0]] == model]
            self.frontend.wait_for_workers([self.workers[name].engine for name in names])
        self.reachability = Reachability(self.workers, self.frontend.port, set(MODELS.values()))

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
            began = time.monotonic()
            reply = await ask(self.frontend.port, body)
            right = reply.answer == (words(scripted_tokens(prompt, body["max_tokens"])), "length")
            if (
                not right
                and reply.status == 200
                and model == "whole"
                and began < self.damaged_until
            ):
                kind, right = "from a damaged engine", True
        self.counts[kind if right else "wrong"] += 1
        if not right and len(self.wrong) < 10:
            self.wrong.append(f"{kind} on {model}: {reply.raw[-300:]}")

    def cause_faults(self, rng, going_on):
        whole, decode = self.workers["agg 1"], self.workers["decode 1"]
        others = [
            self.send_burst,
            self.damage_and_revoke_lease,
            lambda: self.silence_connection(rng),
        ]
        while going_on():
            others.append(others.pop(0))
            others[0]()
            self.abandon_large_requests()
            paths = rng.choice([[self.to_etcd], list(self.to_engines.values())])
            self.degrade(paths, rng.uniform(0.05, 0.3), 0.02)
            for _ in range(20):
                # Before its first token, a fault on decode leaves a handoff to the timeout.
                worker, earliest = rng.choice([(whole, 0), (decode, 1)])
                fault = {**rng.choice(STREAM_FAULTS), "after_tokens": rng.randint(earliest, 4)}
                worker.engine.inject(**fault)
                self.counts["stream faults"] += 1
                time.sleep(0.25)
            self.degrade(paths, 0, 0)
            self.send_poison(rng)
            self.fill(whole, decode, self.workers["prefill 1"])
            self.counts["slow etcd" if self.to_etcd in paths else "slow engines"] += 1
            self.break_and_mend(whole, rng.choice(ENGINE_FAULTS))

    def fill(self, *workers):
        """Their engines refuse a few requests, which go to a peer or are migrated."""
        for worker in workers:
            worker.engine.inject("status", code="UNAVAILABLE", message="the queue is full", times=4)
        self.counts["full queues"] += len(workers)

    def send_poison(self, rng):
        """One request fails every batch that it is in, until it is blocked."""
        engines = [self.workers[f"agg {number}"].engine for number in (1, 2, 3)]
        body = {"model": "whole", "prompt": [POISON, rng.randrange(10, 1000)], "max_tokens": 4}
        for engine in engines:
            engine.post("reset")
            engine.inject("batch_error", prompt_has=POISON, times=100)
        before = sum(engine.state["failed_batches"] for engine in engines)
        # It hurts nothing while all clients wait for another model.
        statuses = []
        while len(statuses) < 10 and 400 not in statuses:
            statuses.append(uvloop.run(ask(self.frontend.port, body)).status)
            # Or its failures would use up an engine's budget of errors.
            time.sleep(1)
        for engine in engines:
            engine.post("reset")
        batches = sum(engine.state["failed_batches"] for engine in engines) - before
        if statuses[-1] != 400 and batches > 2:
            self.wrong.append(f"a request has failed {batches} batches, and is not blocked")
        self.counts["blocked requests"] += statuses[-1] == 400

    def degrade(self, proxies, round_trip_secs, loss):
        for proxy in proxies:
            proxy.round_trip_secs, proxy.loss = round_trip_secs, loss

    def abandon_large_requests(self):
        """Each has an image of 3 MB, and its client leaves before the first token."""
        worker = self.workers["lone 1"]
        body = {"model": "lone", "messages": IMAGE_CHAT, "max_tokens": 1000}

        async def client():
            for _ in range(ABANDONED // 4):
                await ask(self.frontend.port, body, 0.2, "chat/completions")

        async def clients():
            await asyncio.gather(*(client() for _ in range(4)))

        before = worker.metric("sidecar_requests_total", outcome="cancelled")
        worker.engine.inject("stall", seconds=0.5, times=ABANDONED)
        uvloop.run(clients())
        worker.engine.post("reset")
        after = worker.metric("sidecar_requests_total", outcome="cancelled")
        self.counts["large and abandoned"] += int(after - before)

    def send_burst(self):
        """The engine pauses while it arrives, as a real one does in a long step."""
        engine, body = self.workers["lone 1"].engine, {"model": "lone", "prompt": [10]}

        async def burst():
            engine.signal(signal.SIGSTOP)
            asyncio.get_running_loop().call_later(2.5, engine.signal, signal.SIGCONT)
            asking = (ask(self.frontend.port, body | {"max_tokens": 2}) for _ in range(BURST))
            return await asyncio.gather(*asking)

        right = (words(scripted_tokens([10], 2)), "length")
        wrong = [reply for reply in uvloop.run(burst()) if reply.answer != right]
        self.wrong += [f"{len(wrong)} of a burst: {reply.raw[-300:]}" for reply in wrong[:1]]
        self.counts["bursts"] += 1

    def damage_and_revoke_lease(self):
        """The restart makes the worker forget its ejection, so that the next pause is no longer."""
        worker = self.workers["agg 3"]
        self.damaged_until = math.inf
        worker.engine.post("condition", answers="one_token")
        self.time_until(worker, "ejected", "wrong answers")
        worker.engine.post("condition")
        self.damaged_until = time.monotonic()
        self.time_until(worker, "serving", "wrong answers")
        revoke_lease(self.stack, worker.wait_for_state("serving")["worker_id"])
        self.time_until(worker, "draining", "lost leases")
        self.time_until(worker, "serving", "lost leases")
        self.counts["lost leases"] += 1

    def silence_connection(self, rng):
        """It holds up all clients. So it waits until the frontend no longer avoids the first
        worker, or the few other requests there would meet only the faults that have piled up."""
        first = self.workers["agg 1"]
        served = partial(first.metric, "sidecar_requests_total", outcome="completed")
        before = served()
        wait_until(lambda: served() > before, "an answer of the first worker")
        passing = [flag for flag, *_ in self.proxy.connections if flag.is_set()]
        # Nearly all calls take one connection, which chance alone would seldom find.
        self.proxy.traffic.clear()
        time.sleep(0.5)
        rng.choice([max(passing, key=self.proxy.traffic.__getitem__), rng.choice(passing)]).clear()
        self.counts["silent connections"] += 1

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
        with self.reachability.watching():
            self.cause_faults(random.Random(phase), traffic.is_alive)

    def at_rest(self):
        """Each sidecar's use of resources, once nothing is left in it or its engine."""

        def busy(worker):
            state, status = worker.engine.state, worker.status
            held = state["open_requests"], state["sessions"]["held"], state["used_blocks"]
            return any((*held, status["open_requests"], status["open_engine_calls"]))

        # The engine behind the proxy learns only now that the silent connections are over.
        for flag, *_ in list(self.proxy.connections):
            flag.set()
        # Well below the 60 s after which the engine would drop a handoff by itself.
        wait_until(lambda: not any(map(busy, self.workers.values())), "all work to end", 15)
        # Each sidecar gives its free memory back within this time.
        time.sleep(TRIM_SECS + 1)
        return {
            name: {
                "MB": round(memory_mb(worker.sidecar.popen.pid), 1),
                "tasks": min(worker.status["tasks"] for _ in range(5)),
                "descriptors": descriptor_count(worker.sidecar.popen.pid),
                "threads": thread_count(worker.sidecar.popen.pid),
            }
            for name, worker in self.workers.items()
        }


def report(soak, warm, end):
    problems = list(soak.wrong)
    sessions = soak.workers["prefill 1"].engine.state["sessions"]
    print(f"{soak.requests} requests: {dict(soak.counts)}\nhandoffs: {sessions}")
    print(f"slowest, in seconds: {dict(sorted(soak.slowest.items()))}")
    # It does that to a migrating request whose client leaves, and no sidecar can claim those.
    prefill_id = soak.workers["prefill 1"].status["worker_id_decimal"]
    dropped = len(
        re.findall(f"route request cancelled.* worker_id={prefill_id}", soak.frontend.log)
    )
    print(f"prefill calls that the frontend dropped: {dropped}")
    if sessions["expired"] > dropped:
        problems.append(f"{sessions['expired']} handoffs were freed only by the timeout")
    longest = soak.reachability.longest_secs
    print(f"longest ready without an answer, in seconds: {longest}")
    unreachable = (name for name in longest if longest[name] > MAX_UNREACHABLE_SECS)
    ended = soak.reachability.ended_at
    problems += [f"{name} was ready and unreachable until {ended[name]}" for name in unreachable]
    if "shed a call" not in soak.workers["lone 1"].sidecar.log:
        problems.append("no burst made the engine shed a call")
    if not soak.counts["large and abandoned"]:
        problems.append("no large request was abandoned in a sidecar")
    for name, worker in soak.workers.items():
        changes = Counter(worker.state_changes)
        faults = sum(soak.counts[fault] for fault in ENGINE_FAULTS) if name == "agg 1" else 0
        leases = soak.counts["lost leases"] if name == "agg 3" else 0
        if changes["withdrawn"] > faults or changes["draining"] > leases:
            problems.append(f"{name} was withdrawn while it was healthy")
        # A silent connection looks like a stall.
        if changes["ejected"] > leases and name not in ("agg 1", "agg 2", "decode 1"):
            problems.append(f"{name} was ejected while it was healthy")
        print(
            f"{name:10}",
            *(f"{what} {warm[name][what]} -> {end[name][what]};" for what in MAX_GROWTH),
        )
        limits = MAX_GROWTH | ({"MB": BURST_MB} if name == "lone 1" else {})
        grown = [what for what in limits if end[name][what] > warm[name][what] + limits[what]]
        problems += [f"{name} grew in {what}" for what in grown]
    print("\n".join(problems) or "passed")
    return bool(problems)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=120, help="shortest run after warm-up")
    parser.add_argument("--requests", type=int, default=30_000, help="fewest after warm-up")
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    folder = Path(tempfile.mkdtemp(prefix="soak-"))
    print(f"The logs are in {folder}", flush=True)
    with Stack(folder) as stack:
        soak = Soak(stack, arguments.seed)
        # Long enough for each kind of fault, so that a burst's memory is part of the baseline.
        soak.run(45, arguments.requests // 10)
        warm = soak.at_rest()
        # It restarts with each lost lease, and so may be cold now. Its peer has the same load.
        warm["agg 3"]["MB"] = warm["agg 2"]["MB"]
        soak.run(arguments.seconds, soak.requests + arguments.requests)
        return report(soak, warm, soak.at_rest())


if __name__ == "__main__":
    sys.exit(main())
