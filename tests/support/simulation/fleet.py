"""Whole sidecars and fake engines in this process, on the virtual clock.

Each sidecar is `sidecar.worker.main.Sidecar`, with the shipped timeouts. Dynamo, gRPC and what a
sidecar asks of the kernel are stand-ins. So a sidecar uses the transport grpcio here, and
cannot relay KV events, which need ZMQ.
"""

import asyncio
import itertools
import random
import signal
from contextlib import asynccontextmanager
from dataclasses import dataclass
from types import SimpleNamespace

from sidecar.common import worker_name
from sidecar.dynamo_io.errors import DynamoError, Overloaded
from sidecar.dynamo_io.runtime import Context, Endpoint, Runtime
from sidecar.dynamo_io.servers import Planes
from sidecar.fake_engine import EngineOptions, FakeEngine, Fault, scripted_tokens
from sidecar.tools.fleet.findings import find_problems
from sidecar.tools.fleet.survey import Survey, read_members
from sidecar.worker import main
from sidecar.worker.config import parse_config, read_settings
from sidecar.worker.config.settings import Place
from sidecar.worker.health.states import Health
from sidecar.worker.membership.registration import KEPT_VARIABLES
from sidecar.worker.membership.report import STATUS_ENDPOINT, Message, ask_sidecar
from sidecar.worker.probes import HttpRequest
from tests.support.command_lines import flags
from tests.support.metrics import metric_in
from tests.support.simulation.clock import Host, Process
from tests.support.simulation.dynamo import Dynamo
from tests.support.simulation.grpc_calls import Network
from tests.support.waiting import eventually

BACKEND = "dynamo.backend.generate"
PREFILL = "dynamo.prefill.generate"
_PATIENCE_SECS = 3600


class _RecordedHealth(Health):
    def __init__(self, engine, on_change):
        def record(health, is_new_state):
            if is_new_state:
                process.states.append(health.state.value)
            on_change(health, is_new_state)

        process = Process.current()
        process.health = self
        super().__init__(engine, record)


class SenderOnTheLoop:
    """In place of the threads that send chunks. A send that would block is put off."""

    def __init__(self, _):
        self.call_on_loop = asyncio.get_running_loop().call_soon
        self._clients_read = Process.current().host.clients_read
        self._waiting = {}

    @property
    def count(self):
        return 1 + len(self._waiting)

    def schedule(self, sink):
        if self._clients_read.is_set():
            self.call_on_loop(sink.drain)
        elif sink not in self._waiting:
            self._waiting[sink] = asyncio.create_task(self._drain_later(sink))

    async def _drain_later(self, sink):
        await self._clients_read.wait()
        del self._waiting[sink]
        sink.drain()

    def close(self):
        pass


def _round_trip():
    trip = asyncio.get_running_loop().create_future()
    runtime = Process.current().runtime
    # A runtime that hangs runs the task late.
    waiting = asyncio.ensure_future(eventually(lambda: runtime.runs_tasks, timeout=_PATIENCE_SECS))
    waiting.add_done_callback(trip.set_result)
    return trip


def _replace_the_kernel(monkeypatch):
    async def nothing(*_):
        pass

    async def serve_http(host, port, answer):
        Process.current().answer_probe = answer

    def send_queues(_):
        host = Process.current().host
        return SimpleNamespace(count_waiting=lambda: host.unread_answers)

    for name, stand_in in {
        "main.Health": _RecordedHealth,
        "main.return_free_memory": nothing,
        "probes.serve_http": serve_http,
        "serving.answer_locally": nothing,
        "health.runtime_monitor.reset_silent": lambda *_: 0,
        "health.runtime_monitor.round_trip": _round_trip,
        "health.shutdown.SendQueues": send_queues,
        "requests.egress._SenderThreads": SenderOnTheLoop,
    }.items():
        monkeypatch.setattr(f"sidecar.worker.{name}", stand_in)


class Engine:
    """A fake engine, whose attributes are this one's too. It can be killed and started again."""

    def __init__(self, network, port, **options):
        self.address = f"127.0.0.1:{port}"
        self._network = network
        self._options = {"port": port, "transceiver": "python", "step_ms": 10, **options}

    def __getattr__(self, name):
        return getattr(self._fake, name)

    async def start(self, **changes):
        self._options |= changes
        self._process = Process()
        self._fake = FakeEngine(EngineOptions(**self._options))
        await self._process.start(self._fake.__aenter__())
        self.server = self._network.servers[self.address]
        return self

    def kill(self):
        self._fake.scheduler.transceiver.close()
        self._process.end()
        # Its ZMQ sockets are real.
        self.stopped = asyncio.ensure_future(self._fake.stop())

    def inject(self, kind, **fields):
        self._fake.inject(Fault(kind, **fields))

    def mend(self):
        self.inference.faults.clear()
        self.scheduler.wedged = self.scheduler.transceiver.broken = False
        self.scheduler.wake()
        self.server.runs.set()

    @property
    def held_sessions(self):
        return len(self.scheduler.transceiver.held)


class Worker:
    """A sidecar and its engine. As the real command does, it starts again when it asks to."""

    def __init__(self, config, engine):
        self.config = config
        self.engine = engine
        self.host = Host()
        # Every state that it has entered, across restarts.
        self.states = []
        self.exit_code = None
        self._kept = {}

    def start(self):
        self.exit_code = None
        self._kept = {name: self._kept[name] for name in KEPT_VARIABLES if name in self._kept}
        self.process = Process(self.host)
        self.process.states = self.states
        self.process.health = self.process.runtime = None
        self._running = self.process.start(self._run())
        self._running.add_done_callback(self._on_exit)

    async def _run(self):
        return await main.Sidecar(self.config, self._kept).run()

    def _on_exit(self, running):
        self.process.end()
        if not running.cancelled():
            self.exit_code = running.result()
            if self.exit_code is None:
                self.start()

    def terminate(self):
        """Once, since a second signal would end the test's own process."""
        self.process.signal_handlers.pop(signal.SIGTERM)()

    @property
    def state(self):
        return self.process.health and self.process.health.state.value

    @property
    def reason(self):
        return self.process.health.reason

    def fails(self, check):
        return bool(self.process.health) and not self.process.health.passes(check)

    @property
    def runtime(self):
        return self.process.runtime

    @property
    def id(self):
        return self.runtime.worker_id

    @property
    def name(self):
        return worker_name(self.id)

    @property
    def card(self):
        return self.runtime.cards.get(self.config.endpoint_path)

    @property
    def has_instance(self):
        return self.config.endpoint_path in self.runtime.instances

    async def reaches(self, state, within=30):
        try:
            await eventually(lambda: self.state == state, f"the state {state}", within)
        except AssertionError as error:
            raise AssertionError(f"{error}; it is {self.state}, since {self.reason}") from None
        return self

    async def exits(self, within=30):
        await eventually(lambda: self.exit_code is not None, "its exit", within)
        return self.exit_code

    async def http(self, target, method="GET"):
        """The status and the body from its probe port."""
        path, _, query = target.partition("?")
        return await self.process.answer_probe(HttpRequest(method, path, "127.0.0.1", query))

    async def probes(self, *paths):
        return [(await self.http(path))[0] for path in paths]

    async def status(self):
        return (await self.http("/status"))[1]

    async def set_taints(self, *taints):
        await self.runtime.routes["update/model_taints"]({"taints": list(taints)})

    def metric(self, name, **labels):
        return metric_in("".join(render() for render in self.runtime.metrics), name, **labels)


@dataclass
class Answer:
    tokens: list
    error: DynamoError | None
    is_whole: bool

    @property
    def can_migrate(self):
        return str(self.error).startswith("Unavailable")


class Simulation:
    """It also plays the frontend: round robin, with a prefill first if there is one."""

    def __init__(self, monkeypatch, model):
        _replace_the_kernel(monkeypatch)
        self.dynamo = Dynamo(monkeypatch)
        self.network = Network(monkeypatch)
        self.clock = asyncio.get_running_loop()
        self.model = model
        self.backend = "etcd"
        self.migration_limit = 0
        # In place of round robin, which would pair each prefill worker with one decode worker.
        self.at_random = False
        self._dice = random.Random(0)
        self.workers = []
        self._turns = {BACKEND: itertools.count(), PREFILL: itertools.count()}
        self._own = Process()

    async def __aenter__(self):
        self.etcd = await self.listen(2379)
        runtime = await self._own.start(self._open_runtime())
        self._endpoints = {p: Endpoint(runtime, p) for p in (BACKEND, PREFILL, STATUS_ENDPOINT)}
        return self

    async def __aexit__(self, *_):
        for worker in self.workers:
            worker.process.end()
            worker.engine.kill()
        self._own.end()
        await asyncio.sleep(1)

    async def _open_runtime(self):
        return Runtime(Planes(self.backend, "tcp"))

    async def listen(self, port, greeting=b""):
        """A server that a sidecar only looks for, such as etcd or NATS."""

        def greet(_, writer):
            writer.write(greeting)
            writer.close()

        return await self._own.start(asyncio.start_server(greet, "localhost", port))

    async def engine(self, **options):
        return await Engine(
            self.network, next(self.network.ports), model=self.model, **options
        ).start()

    async def launch(self, role="agg", sidecar=None, variables=None, **engine_options):
        """A worker that has only just been started."""
        engine = await self.engine(**engine_options)
        options = {
            "grpc_endpoint": engine.address,
            "grpc_transport": "grpcio",
            "grpc_connections": 1,
            "model_path": self.model,
            "verify_model": "false",
            "dyn_default_thinking_mode": "none",
            "disaggregation_mode": role,
            "discovery_backend": self.backend,
            "probe_port": 8081,
        }
        worker = Worker(parse_config(flags(**options | (sidecar or {})), variables or {}), engine)
        self.workers.append(worker)
        worker.start()
        if self.backend == "kubernetes":
            self._own.start(self._probe_readiness(worker))
        return worker

    async def worker(self, role="agg", sidecar=None, variables=None, **engine_options):
        """A worker that serves."""
        worker = await self.launch(role, sidecar, variables, **engine_options)
        await worker.reaches("serving")
        await eventually(lambda: worker.runtime.is_listed, "its pod to be ready")
        return worker

    async def start(self, *roles, **options):
        return [await self.worker(role, **options) for role in roles]

    async def _probe_readiness(self, worker):
        while True:
            worker.host.is_ready = bool(worker.state) and worker.process.health.is_ready
            await asyncio.sleep(1)

    def routable(self, path=BACKEND):
        cards = self.dynamo.cards(path)
        return [worker for worker in self.dynamo.instances(path) if worker in cards]

    def _choose(self, path):
        client = self._endpoints[path]._client
        listed = [w for w in self.routable(path) if not (client and client.avoids(w))]
        if not (listed := listed or self.routable(path)):
            raise DynamoError("no worker is listed")
        return (
            self._dice.choice(listed)
            if self.at_random
            else listed[next(self._turns[path]) % len(listed)]
        )

    async def send(self, path, request, worker):
        chosen = worker.id if worker else self._choose(path)
        return chosen, await self._endpoints[path].ask(chosen, _PATIENCE_SECS, request)

    async def prefill(self, request, worker=None):
        """The request for the decode leg."""
        chosen, (chunk,) = await self.send(PREFILL, request, worker)
        return request | {
            "prefill_result": {"disaggregated_params": chunk["disaggregated_params"]},
            "routing": request.get("routing", {}) | {"prefill_worker_id": chosen},
            "migration_link": chunk.get("worker_trace_link"),
        }

    async def _attempt(self, request, worker, ids):
        """Adds the tokens to `ids`, and a note for the retry to `request`."""
        leg = request
        if "prefill_result" not in request and self.routable(PREFILL):
            leg = await self.prefill(request)
        endpoint = self._endpoints[BACKEND]
        await endpoint.watch()
        context = Context()
        try:
            chosen = worker.id if worker else self._choose(BACKEND)
            async for chunk in await endpoint.stream(chosen, leg, context):
                if (chunk.get("index") or 0) == 0:
                    ids += chunk["token_ids"]
                if link := chunk.get("worker_trace_link"):
                    request["migration_link"] = link
        except asyncio.CancelledError:
            context.stop_generating()
            raise

    def ask(self, prompt=(10, 11), tokens=4, to=None, **fields):
        """A task that gives the Answer."""

        async def answer():
            request = {"token_ids": prompt, "stop_conditions": {"max_tokens": tokens}, **fields}
            ids = []
            for retries_left in range(self.migration_limit, -1, -1):
                first = to if retries_left == self.migration_limit else None
                try:
                    await self._attempt(request, first, ids)
                    return Answer(ids, None, ids == scripted_tokens(prompt, tokens))
                except DynamoError as error:
                    failed = Answer(ids, error, False)
                if not (failed.can_migrate or isinstance(failed.error, Overloaded)):
                    break
                request["token_ids"] = [*prompt, *ids]
                request["stop_conditions"] = {"max_tokens": tokens - len(ids)}
            return failed

        return self._own.start(answer())

    async def answers(self, count=10, prompt=(10, 11), **options):
        """Whether each of so many requests in a row gets its whole answer."""
        return all([(await self.ask(prompt, **options)).is_whole for _ in range(count)])

    @asynccontextmanager
    async def traffic(self, *prompts, per_sec=4, **options):
        """Requests with these prompts in turn. Yields the list of their answers so far."""

        async def ask_again_and_again():
            for prompt in itertools.cycle(prompts or [(10, 11)]):
                self.ask(prompt, **options).add_done_callback(keep)
                await asyncio.sleep(1 / per_sec)

        def keep(task):
            if not task.cancelled():
                answers.append(task.result())

        answers = []
        asking = self._own.start(ask_again_and_again())
        try:
            yield answers
        finally:
            asking.cancel()

    async def tell(self, worker, **message):
        """As `cordon` and `uncordon` do. Gives the refusal, if there is one."""
        sidecars = self._endpoints[STATUS_ENDPOINT]
        return (await ask_sidecar(sidecars, worker.id, Message(**message), 30))[1].refusal

    async def survey(self):
        sidecars = self._endpoints[STATUS_ENDPOINT]
        await sidecars.watch()
        place = read_settings(Place, {}, {"DYN_DISCOVERY_BACKEND": self.backend})
        return Survey("memory", await read_members(place, set(), sidecars))

    async def findings(self):
        """What `status` finds, by its kind and its workers."""
        return {(f.check, *f.subjects): f for f in find_problems(await self.survey())}
