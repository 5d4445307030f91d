"""One rank's relay, between the fake engine's own cache and a model of Dynamo's router."""

from collections import Counter

import msgspec
import pytest

from sidecar.fake_engine.blocks import BlockPool
from sidecar.openengine.token_ids import encode_prompt
from sidecar.worker.kv_events.batch import Batch
from sidecar.worker.kv_events.prompts import Prompts
from sidecar.worker.kv_events.relay import Relay
from sidecar.worker.kv_events.view import View
from sidecar.worker.metrics import Metrics

BLOCK = 2


class Done(Exception):
    pass


class RouterModel:
    """As Dynamo does, it drops a block of unknown parent, and counts each store of a block."""

    def __init__(self):
        self.prefixes = {}
        self.references = Counter()
        self.events = []

    def publish(self, events):
        (event,) = events
        self.events.append(event)
        if event["type"] == "removed":
            for block in event["block_hashes"]:
                self.references[block] -= 1
                if self.references[block] <= 0:
                    del self.references[block]
                    self.prefixes.pop(block, None)
            return
        self.references.update(event["block_hashes"])
        parent = event["parent_hash"]
        prefix = (event["cache_salt"],) if parent is None else self.prefixes.get(parent)
        for place, block in enumerate(event["block_hashes"] if prefix else ()):
            prefix += tuple(event["token_ids"][place * BLOCK :][:BLOCK])
            self.prefixes[block] = prefix

    @property
    def view(self):
        """Each known prefix, as its salt and then its tokens."""
        return set(self.prefixes.values())


def prefixes_of(prompt, salt=None):
    return {(salt, *prompt[:end]) for end in range(BLOCK, len(prompt) + 1, BLOCK)}


class World:
    def __init__(self, retained, holes=(), layout="cpp"):
        """The replay keeps `retained` batches, and `holes` says which ones a reply loses."""
        self.retained, self.holes, self.layout = retained, list(holes), layout
        self.clock = self.engines = 0
        self.restart_engine()
        self.restart_sidecar()

    def restart_engine(self):
        self.pool = BlockPool(10**6, BLOCK, self.layout, journal=True)
        self.log, self.live, self.asked = [], [], set()
        self.engines += 1

    def restart_sidecar(self):
        """It is a new worker to the router."""
        self.metrics, self.router, self.prompts = Metrics(), RouterModel(), Prompts(BLOCK)
        self.live = []
        counters = self.metrics.relay(0)
        view = View(0, BLOCK, self.router.publish, self.prompts, counters)
        self.relay = Relay(0, BLOCK, view, counters)

    @property
    def cache(self):
        pool = self.pool
        return {p for p in self.asked if pool._is_cached(list(pool._keys(p[1:], p[0] or ""))[-1])}

    def ask(self, prompt, salt=None, fate="sent", *, seen=True):
        """Returns whether the engine stored anything new."""
        if seen:
            self.prompts.add(encode_prompt(prompt), salt)
        self.asked |= prefixes_of(prompt, salt)
        lease = self.pool.acquire(prompt, salt or "", 1)
        self.pool.store(lease, prompt)
        self.pool.release(lease)
        return self.publish(fate)

    def evict(self, count, fate="sent"):
        self.pool.evict(count)
        self.publish(fate)

    def publish(self, fate):
        events, self.pool.events = self.pool.events, []
        if events:
            self.clock += 1
            payload = msgspec.msgpack.encode([float(self.clock), events, 0])
            batch = Batch(len(self.log), payload[:-2] if fate == "garbled" else payload)
            self.log.append(None if fate == "never kept" else batch)
            self.live += [batch] * {"lost": 0, "never kept": 0, "twice": 2}.get(fate, 1)
        return bool(events)

    async def next_batch(self, patience_secs):
        if not self.live:
            raise Done
        return self.live.pop(0)

    async def replay(self, start, *, unless_live):
        if unless_live and self.live:
            return
        kept = self.log[max(start, len(self.log) - self.retained) :]
        for place, batch in enumerate(filter(None, kept)):
            if not (place and self.holes and self.holes.pop()):
                yield batch

    async def read(self):
        await self.relay.set_engine(str(self.engines))
        with pytest.raises(Done):
            await self.relay.follow(self)

    async def settle(self):
        """A batch that arrives shows every loss before it."""
        self.ask([1000 + self.clock] * BLOCK)
        await self.read()

    def count(self, name, **labels):
        labels = {"dp_rank": "0", **labels}
        return self.metrics.registry.get_sample_value(f"sidecar_kv_{name}_total", labels)
