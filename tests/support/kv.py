"""Workers that publish KV events, and ways to see what the real router makes of them."""

import itertools
from typing import NamedTuple

from tests.support.ports import free_port
from tests.support.waiting import wait_until

BLOCK = 32
BLOCKS = 4
_prefixes = itertools.count()


class Place(NamedTuple):
    worker_id: int
    rank: int


class Routed(NamedTuple):
    place: Place
    # Blocks that the router expected to be cached there, and blocks that were.
    believed: int
    cached: int


def event_options(ranks=2, replay=True):
    options = {"dp_size": ranks, "kv_events_endpoint": f"tcp://127.0.0.1:{free_port(ranks)}"}
    if replay:
        options["kv_replay_endpoint"] = f"tcp://127.0.0.1:{free_port(ranks)}"
    return options


def wait_subscribed(engine, count=1):
    def subscribed():
        return all(s["subscribers"] == count for s in engine.wait_ready().state["kv_streams"])

    wait_until(subscribed, f"{count} relays on each rank")


def new_prefix():
    high, low = divmod(next(_prefixes), 1000)
    return [10 + high, 10 + low] + [20] * (BLOCKS * BLOCK - 2)


def worker_id(worker):
    worker.wait_for_state("serving")
    return worker.status["worker_id"]


class Router:
    def __init__(self, frontend, disaggregated=False):
        self.frontend = frontend
        pins = ("prefill_worker_id", "prefill_dp_rank")
        self._pins = pins if disaggregated else ("backend_instance_id", "dp_rank")

    def ask(self, prefix, place=None, **further):
        """None when the frontend does not yet know the worker."""
        nvext = {"extra_fields": ["timing", "worker_id"], **further}
        nvext |= dict(zip(self._pins, place, strict=True)) if place else {}
        reply = self.frontend.post(prompt=[*prefix, 11], max_tokens=1, nvext=nvext)
        if reply.status_code != 200:
            return None
        usage, told = reply.json()["usage"], reply.json()["nvext"]
        return Routed(
            Place(told["worker_id"]["prefill_worker_id"], told["worker_id"]["prefill_dp_rank"]),
            round(told["timing"]["kv_hit_rate"] * (len(prefix) // BLOCK + 1)),
            usage["prompt_tokens_details"]["cached_tokens"] // BLOCK,
        )

    def store(self, place):
        prefix = new_prefix()
        assert wait_until(lambda: self.ask(prefix, place), "the worker").place == place
        return prefix

    def settle(self, place):
        """Events keep their order, so once a new prefix is known, so is all that came before."""
        marker = self.store(place)
        wait_until(lambda: self.ask(marker, place).believed, f"the router to hear from {place}")

    def assert_finds(self, prefix, place):
        self.settle(place)
        assert self.ask(prefix) == (place, BLOCKS, BLOCKS)

    def assert_forgot(self, prefix, place):
        self.settle(place)
        assert self.ask(prefix, place).believed == 0
