"""Opens Dynamo's runtime, and watches what it needs: threads, descriptors, servers and readers."""

import asyncio
import ctypes
import itertools
import logging
import os
import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from sidecar.common import POLL_SECS, REPLY_SECS, SidecarError, descriptors
from sidecar.common.tasks import every, spawn
from sidecar.dynamo_io.cards import ask_etcd
from sidecar.dynamo_io.connections import StalledAnswers, reset_silent
from sidecar.dynamo_io.errors import DynamoError, NoAnswer, bounded
from sidecar.dynamo_io.runtime import REQUEST_LIMIT, Endpoint, Runtime, limit_requests, round_trip
from sidecar.dynamo_io.servers import (
    CONNECT_TIMEOUT_VARIABLES,
    NatsCheck,
    ports_in,
    unreachable_server,
)
from sidecar.worker.config import Config
from sidecar.worker.health.states import Check, Health
from sidecar.worker.requests.handler import Handler

logger = logging.getLogger(__name__)

# Dynamo buffers this much for a client that does not read. Only the TCP response plane lets us cut
# one off, which we do past the most, or past the spared ones when memory is short.
_STALLED_CLIENT_BYTES = 8 << 20
_MAX_STALLED_CLIENTS = 64
_SPARED_CLIENTS = 8
# The last is still too short for three liveness probes in a row to fail.
_CONNECT_TIMEOUTS_SECS = (3, 6, 10)
_SPARE_DESCRIPTORS = 8
# So that a worker at its limit does not come and go with each request.
_DESCRIPTORS_MEND_SECS = 2
# A trim takes about 15 ms after a burst, and next to nothing otherwise.
TRIM_SECS = 10
_NATS_POLL_SECS = 2
# Dynamo's client may wait this long before it connects again.
_RECONNECT_SECS = 4
# Dynamo logs three lines for each, so they are rare.
_PING_AFTER_SECS = 12
# After a failed call, Dynamo's own client avoids the instance for 5 s.
_SECOND_PING_AFTER_SECS = 6


def _limit_requests(config: Config) -> None:
    # The rest of the descriptors is for all that is no request.
    room = max(descriptors.limit() * 3 // 4 - 64, 8)
    if room >= REQUEST_LIMIT or config.response_plane == "quic":
        return
    limit_requests(room)
    if config.request_plane == "nats":
        logger.warning(
            "with %d file descriptors, a burst of over %d requests can use them all up, since "
            "Dynamo holds back none on NATS; raise the hard limit, or use --request-plane tcp",
            descriptors.limit(),
            room,
        )


async def open_runtime(config: Config, health: Health) -> Runtime:
    """Dynamo would wait for its servers too, but with the interpreter locked. The probes would
    then go unanswered, and Kubernetes would restart the engine along with us."""
    # Dynamo's publisher writes the trace files, and reads only the variable.
    os.environ["DYN_FPM_TRACE"] = str(int(config.fpm_trace))
    _limit_requests(config)
    left_to_us = [name for name in CONNECT_TIMEOUT_VARIABLES if not os.environ.get(name)]
    timeouts = itertools.chain(_CONNECT_TIMEOUTS_SECS, itertools.repeat(_CONNECT_TIMEOUTS_SECS[-1]))
    deadline = time.monotonic() + config.grpc_startup_deadline_secs
    while True:
        problem = await unreachable_server(config.planes)
        pause = 2 * POLL_SECS
        if problem is None:
            os.environ.update(dict.fromkeys(left_to_us, str(next(timeouts))))
            try:
                runtime = Runtime(config.planes)
            except NoAnswer as error:
                problem = SidecarError(
                    f"Dynamo cannot connect ({error})",
                    "check that server, and ETCD_ENDPOINTS or NATS_SERVER with their credentials",
                )
                # Long enough for a probe to get through between two attempts.
                pause = 6
            else:
                health.report(Check.DISCOVERY, None)
                # A pod starts its engine only after /live has passed, so that cannot depend on it.
                runtime.set_live(True)
                return runtime
        if time.monotonic() > deadline:
            raise SidecarError(f"{problem}, or raise --grpc-startup-deadline-secs")
        health.report(Check.DISCOVERY, str(problem))
        await asyncio.sleep(pause)


async def return_free_memory() -> None:
    """Runs until cancelled. The C library keeps what a burst has freed, and a little more with
    each, since Dynamo's threads all have heaps of their own."""
    await every(TRIM_SECS, partial(asyncio.to_thread, ctypes.CDLL(None).malloc_trim, 0))


async def watch_process(health: Health) -> None:
    """Runs until cancelled. It counts ticks, so that a pause of the whole process is no hang."""
    trip = round_trip()
    hung_secs = lacking_secs = 0.0
    while True:
        # Dynamo opens a connection for each answer, and says nothing to the client if it cannot.
        has_spare = descriptors.are_free(_SPARE_DESCRIPTORS)
        lacking_secs = lacking_secs - POLL_SECS if has_spare else _DESCRIPTORS_MEND_SECS
        health.report(Check.DESCRIPTORS, descriptors.exhaustion() if lacking_secs > 0 else None)
        await asyncio.sleep(POLL_SECS)
        problem = None
        if trip.done():
            trip = round_trip()
        else:
            problem = "Dynamo's runtime has stopped running its tasks; restart the sidecar"
        hung_secs = hung_secs + POLL_SECS if problem else 0.0
        health.report(Check.RUNTIME, problem if hung_secs >= REPLY_SECS else None)


async def watch_etcd_connections(endpoint: Endpoint) -> None:
    """Workaround, to 1.7: Dynamo waits on a silent connection until the lease is over, even if
    etcd has long been back. A slow etcd is not silent, since it acknowledges each call at once."""
    patience = REPLY_SECS / 2
    while endpoint.runtime.planes.discovery_backend == "etcd":
        try:
            await bounded(ask_etcd(endpoint), patience)
        except NoAnswer:
            with suppress(OSError):  # no descriptor is left, which is reported elsewhere
                if await asyncio.to_thread(reset_silent, ports_in("ETCD_ENDPOINTS"), patience - 1):
                    logger.warning("replacing a silent connection to etcd")
        except DynamoError as error:
            logger.debug("etcd cannot be reached: %s", error)
        await asyncio.sleep(2 * POLL_SECS)


async def cut_stalled_clients(handler: Handler, answers: StalledAnswers) -> None:
    """Call this often, since `answers` learns from each look which has been stalled longest."""
    budget = handler.requests.budget
    stalled = handler.egress.parked_threads
    budget.shares["clients that have stopped reading"] = stalled * _STALLED_CLIENT_BYTES
    beyond = -((budget.for_large_work - budget.used) // _STALLED_CLIENT_BYTES)
    excess = max(min(beyond, stalled - _SPARED_CLIENTS), stalled - _MAX_STALLED_CLIENTS, 0)
    if stalled > _SPARED_CLIENTS // 2:
        with suppress(OSError):  # no descriptor is left, which is reported elsewhere
            if cut := await asyncio.to_thread(answers.cut_longest, excess):
                logger.warning(
                    "%d clients have stopped reading, so the %d that stopped first are cut off",
                    *(stalled, cut),
                )


async def _answer_ping(request: object) -> AsyncIterator[bool]:
    yield True


@dataclass
class NatsMonitor:
    """Owns the request plane's part of the health, on the event loop.

    Dynamo's client would wait minutes before it noticed a fault. A request that arrives proves the
    plane, so a busy worker never has to ask.
    """

    endpoint: Endpoint
    health: Health
    handler: Handler
    restart: Callable[[str], None]
    _servers: NatsCheck = field(default_factory=NatsCheck)
    _ping_due: float = 0
    _lost_pings: int = 0

    async def run(self) -> None:
        """Runs until cancelled."""
        # This task outlasts the monitor, and ends with the runtime.
        self._serving = spawn(self._serve_pings())
        # Learns how the server greets, and who else is in its cluster.
        await self._servers.problem()
        self._note_success()
        while True:
            received = self.handler.received_requests
            await asyncio.sleep(_NATS_POLL_SECS)
            if received != self.handler.received_requests:
                self._note_success()
            elif await self._servers.problem() and (problem := await self._servers.problem()):
                if received == self.handler.received_requests:
                    await self._wait_out(problem)
            elif time.monotonic() >= self._ping_due:
                await self._check_own_connection()

    async def _serve_pings(self) -> None:
        while True:
            with suppress(DynamoError):  # the discovery monitor reports it
                return await self.endpoint.serve(_answer_ping)
            await asyncio.sleep(_NATS_POLL_SECS)

    def _note_success(self) -> None:
        self._lost_pings = 0
        self._ping_due = time.monotonic() + _PING_AFTER_SECS

    async def _wait_out(self, problem: str) -> None:
        self.health.report(Check.REQUEST_PLANE, problem)
        while await self._servers.problem():
            await asyncio.sleep(_NATS_POLL_SECS / 4)
        await asyncio.sleep(_RECONNECT_SECS)
        self.health.report(Check.REQUEST_PLANE, None)
        self._note_success()

    async def _check_own_connection(self) -> None:
        try:
            await self.endpoint.ask(self.endpoint.worker_id, REPLY_SECS)
        except DynamoError:
            # Dynamo calls only what discovery lists, which on Kubernetes an unready pod is not.
            self._lost_pings += self.endpoint.lists_us
            self._ping_due = time.monotonic() + _SECOND_PING_AFTER_SECS
        else:
            self._note_success()
        if self._lost_pings >= 2:
            self.restart("no request gets through NATS, although a server is there")
