"""Stands in for Dynamo's runtime, below `sidecar.dynamo_io`: discovery, calls and publishers.

It raises Dynamo's own untyped errors. tests/simulation/test_dynamo_contract.py holds it and the
real runtime to the same behaviour, so add a case there for each behaviour that you add here.
"""

import asyncio
import inspect
import itertools
import json
import math
import time
from collections import defaultdict
from types import SimpleNamespace

from dynamo import llm
from dynamo.llm.exceptions import InvalidArgument

from sidecar.common import Role
from sidecar.dynamo_io import cards, runtime
from sidecar.dynamo_io.errors import typed_errors
from sidecar.dynamo_io.servers import least_lease_left
from tests.support.simulation.clock import Process

# What the text of a worker's error starts with at its caller, by the error's type.
_ERROR_CLASSES = {
    "Unknown": "Internal",
    "ConnectionTimeout": "DeadlineExceeded",
    "WorkerOverloaded": "CapacityExhausted",
    "ResourceExhausted": "CapacityExhausted",
}
_AVOIDED_AFTER = ("CannotConnect", {"Backend": "EngineShutdown"})
_AVOIDED_SECS = 5
_LOOK_SECS = 0.1


class Dynamo:
    """One discovery, shared by every runtime that is opened once this is made."""

    def __init__(self, monkeypatch):
        self.runtimes = {}
        # The latest load that each worker has published, by its id and rank.
        self.used_blocks = {}
        self.ids = itertools.count(0x1000)
        monkeypatch.setattr(runtime, "DistributedRuntime", lambda _, **p: _Runtime(self, **p))
        monkeypatch.setattr(cards, "add_card", _add_card)
        monkeypatch.setattr(llm, "unregister_model", _Endpoint.remove_card)
        monkeypatch.setattr(llm, "update_model_taints", _Endpoint.set_taints)
        monkeypatch.setattr(llm, "FpmEventSubscriber", _CardSubscriber)
        monkeypatch.setattr(runtime, "WorkerMetricsPublisher", _LoadPublisher)

    def _listed(self):
        return ((worker, found) for worker, found in self.runtimes.items() if found.is_listed)

    def instances(self, path):
        return [worker for worker, found in self._listed() if path in found.instances]

    def cards(self, path):
        return {
            worker: found.cards[path] for worker, found in self._listed() if path in found.cards
        }

    def revoke_lease(self, worker_id):
        self.runtimes[worker_id].lose_lease()


class _Runtime:
    def __init__(self, dynamo, discovery_backend, **_):
        self.dynamo = dynamo
        self.process = Process.current()
        self.worker_id = next(dynamo.ids)
        self.on_kubernetes = discovery_backend == "kubernetes"
        self.has_lease = True
        # Without it, calls to this runtime are lost, as on a silent connection to NATS.
        self.gets_requests = True
        self.lost_requests = 0
        self.runs_tasks = True
        self.instances = set()
        self.cards = {}
        self.handlers = {}
        self.routes = {}
        self.metrics = []
        self.ended = asyncio.Event()
        self.register_engine_route = self.routes.__setitem__
        dynamo.runtimes[self.worker_id] = self.process.runtime = self
        self.process.closers.append(self.shutdown)
        if not self.on_kubernetes:
            self._renewing = asyncio.create_task(self._renew_lease())

    @property
    def is_listed(self):
        host = self.process.host
        return not self.on_kubernetes or (host.is_ready and host.has_labels)

    def endpoint(self, path):
        return _Endpoint(self, path)

    def set_health_status(self, live):
        self.is_live = live

    def shutdown(self):
        self.lose_lease()
        self.ended.set()

    def lose_lease(self):
        self.has_lease = False
        self.instances.clear()
        self.cards.clear()

    async def round_trip(self):
        await self.process.host.reaches_discovery.wait()
        await asyncio.sleep(self.process.host.discovery_round_trip_secs)

    async def write(self, error_without_lease):
        await self.round_trip()
        if not self.has_lease:
            raise Exception(error_without_lease)

    async def _renew_lease(self):
        """Half-way through. A runtime that cannot renew it shuts itself down."""
        while self.has_lease:
            await asyncio.sleep(least_lease_left())
            try:
                await asyncio.wait_for(self.round_trip(), least_lease_left())
            except asyncio.TimeoutError:
                break
        self.shutdown()


class _Endpoint:
    def __init__(self, owner, path):
        self.runtime = owner
        self.path = path
        self.metrics = SimpleNamespace(register_prometheus_expfmt_callback=owner.metrics.append)

    def connection_id(self):
        return self.runtime.worker_id

    async def client(self):
        await self.runtime.round_trip()
        if self.runtime.ended.is_set():
            raise Exception("the watch was cancelled before it was established")
        return _Client(self.runtime, self.path)

    async def first_token_source(self, worker_type):
        return None

    async def register_endpoint_instance(self):
        await self.runtime.write("Unable to re-register endpoint instance to discovery")
        self.runtime.instances.add(self.path)

    async def unregister_endpoint_instance(self):
        await self.runtime.round_trip()
        self.runtime.instances.discard(self.path)

    async def serve_endpoint(self, handler, **_):
        await self.runtime.write("Unable to register service for discovery")
        self.runtime.handlers[self.path] = handler, inspect.signature(handler).parameters
        self.runtime.instances.add(self.path)
        await self.runtime.ended.wait()

    async def remove_card(self):
        await self.runtime.round_trip()
        self.runtime.cards.pop(self.path, None)

    async def set_taints(self, taints):
        await self.runtime.round_trip()
        if self.path not in self.runtime.cards:
            raise Exception("Could not find key")
        self.runtime.cards[self.path]["runtime_config"]["taints"] = sorted(taints)


async def _add_card(endpoint, card, taints):
    """The card has no checksums, so only the real runtime shows a conflict of files."""
    owner = endpoint.native.runtime
    with typed_errors():
        await owner.write("etcdserver: requested lease not found")
    is_prefill = card.role is Role.PREFILL
    owner.cards[endpoint.path] = {
        "display_name": card.model_name,
        "source_path": card.model_path,
        "kv_cache_block_size": card.block_size,
        "model_type": "Prefill" if is_prefill else " | ".join(map(str.title, card.endpoint_types)),
        "worker_type": "aggregated" if card.role is Role.AGGREGATED else card.role.value,
        "aliases": list(card.aliases),
        "runtime_config": {**card.runtime, "taints": sorted(taints)},
    }


class _CardSubscriber:
    """It shows no card until its first listing has come, and does not say when that is."""

    def __init__(self, endpoint):
        self._endpoint = endpoint

    def start_tracking(self):
        self._listing = asyncio.create_task(self._endpoint.runtime.round_trip())

    def get_model_cards(self):
        if not self._listing.done():
            return {}
        listed = self._endpoint.runtime.dynamo.cards(self._endpoint.path)
        return {str(worker): json.dumps(card) for worker, card in listed.items()}

    def shutdown(self):
        self._listing.cancel()


class _LoadPublisher:
    async def create_endpoint(self, endpoint):
        self._runtime = endpoint.runtime

    def publish(self, rank, kv_used_blocks):
        self._runtime.dynamo.used_blocks[self._runtime.worker_id, rank] = kv_used_blocks


class _Client:
    def __init__(self, owner, path):
        self._runtime = owner
        self._path = path
        self._seen = []
        self._avoided_until = defaultdict(lambda: -math.inf)

    def instance_ids(self):
        if self._runtime.process.host.reaches_discovery.is_set():
            self._seen = self._runtime.dynamo.instances(self._path)
        return self._seen

    def avoids(self, worker_id):
        return time.monotonic() < self._avoided_until[worker_id]

    async def wait_for_instances(self):
        while all(map(self.avoids, self.instance_ids())):
            await asyncio.sleep(_LOOK_SECS)

    async def wait_for_instance_by_runtime_data(self, key, value, timeout_secs):
        deadline = time.monotonic() + timeout_secs
        while time.monotonic() < deadline:
            for worker, card in self._runtime.dynamo.cards(self._path).items():
                data = card["runtime_config"].get("runtime_data", {})
                if worker in self.instance_ids() and data.get(key) == value:
                    return worker
            await asyncio.sleep(_LOOK_SECS)
        raise TimeoutError

    async def direct(self, request, worker_id, annotated, context):
        if worker_id not in self.instance_ids():
            raise Exception(f"Unavailable: instance_id={worker_id} not found for endpoint")
        callee = self._runtime.dynamo.runtimes[worker_id]
        stream = _Stream()
        callee.lost_requests += not callee.gets_requests
        if callee.gets_requests:
            # What crosses the wire is a copy.
            answering = stream.fill(*callee.handlers[self._path], _copy(request), context)
            callee.process.start(answering).add_done_callback(stream.note_end)
        return self._read(stream, worker_id)

    async def _read(self, stream, worker_id):
        while (chunk := await stream.chunks.get()) is not None:
            if not isinstance(chunk, dict) or not chunk.get("_dynamo_annotated"):
                yield chunk
                continue
            kind, message = chunk["error"]["error_type"], chunk["error"]["message"]
            name = kind["Backend"] if isinstance(kind, dict) else kind
            if name == "InvalidArgument":
                raise InvalidArgument(message)
            if kind in _AVOIDED_AFTER:
                self._avoided_until[worker_id] = time.monotonic() + _AVOIDED_SECS
            raise ValueError(f"{_ERROR_CLASSES.get(name, 'Unavailable')}: {message}")


def _copy(value):
    return json.loads(json.dumps(value, default=list))


class _Stream:
    """One answer. It is also the sender that a handler is given."""

    def __init__(self):
        self.chunks = asyncio.Queue()

    async def fill(self, handler, parameters, request, context):
        offered = {"context": context, "response_sender": self}
        async for chunk in handler(request, **{n: offered[n] for n in offered if n in parameters}):
            self.send(chunk)

    def note_end(self, task):
        if task.cancelled():
            self._fail("Disconnected", "the stream ended before the generation completed")
        elif error := task.exception():
            self.close_with_error(repr(error))
        self.close()

    def send(self, chunk):
        self.chunks.put_nowait(_copy(chunk))

    def close(self):
        self.chunks.put_nowait(None)

    def close_with_error(self, message):
        self._fail("Unknown", message)

    def _fail(self, name, message):
        error = {"error_type": {"Backend": name}, "message": message}
        self.send({"_dynamo_annotated": True, "error": error})
