"""Workers that publish KV events, and ways to see what the router makes of them."""

import itertools
import json

from tests.support.ports import free_port
from tests.support.waiting import wait_until

BLOCK = 32
_prefixes = itertools.count()


def event_options(ranks=2, replay=True):
    options = {"dp_size": ranks, "kv_events_endpoint": f"tcp://127.0.0.1:{free_port(ranks)}"}
    if replay:
        options["kv_replay_endpoint"] = f"tcp://127.0.0.1:{free_port(ranks)}"
    return options


def wait_subscribed(engine):
    def subscribed():
        return all(stream["subscribers"] for stream in engine.state["kv_streams"])

    wait_until(subscribed, "a relay on each rank")


def new_prefix(blocks=4):
    high, low = divmod(next(_prefixes), 1000)
    return [10 + high, 10 + low] + [20] * (blocks * BLOCK - 2)
