"""Dynamo's runtime: opens it, with our metrics on its /metrics, and watches that it runs."""

import asyncio
import itertools
import logging
import os
import re
import time
from dataclasses import dataclass

from dynamo.runtime import Context, DistributedRuntime, Endpoint

from sidecar.common import descriptors
from sidecar.common.role import Role
from sidecar.common.text import printable
from sidecar.config import Config
from sidecar.lifecycle.health import Check, Health
from sidecar.lifecycle.servers import unreachable_server
from sidecar.logs import log_is_blocked
from sidecar.telemetry.metrics import Metrics

logger = logging.getLogger(__name__)

# In the error for a new watch, once the runtime has shut itself down for want of a lease.
RUNTIME_ENDED = "cancelled before it was established"

_CONNECT_TIMEOUT_VARIABLES = (
    "ETCD_STARTUP_CONNECT_TIMEOUT_SECONDS",
    "NATS_STARTUP_CONNECT_TIMEOUT_SECONDS",
)
# The last is still too short for three liveness probes in a row to fail.
_CONNECT_TIMEOUTS_SECS = (3, 6, 10)
_RETRY_SECS = 1
_TICK_SECS = 0.5
_DYNAMOS_OWN_REQUEST_LIMIT = 10_000
_DESCRIPTOR_TICK_SECS = 0.5
_SPARE_DESCRIPTORS = 8
# So that a worker at its limit does not come and go with each request.
_GOOD_TICKS = 4
_HUNG_AFTER_SECS = 3.5


@dataclass(frozen=True)
class Dynamo:
    runtime: DistributedRuntime
    endpoint: Endpoint
    metrics: Metrics


def create_runtime(config: Config) -> DistributedRuntime:
    return DistributedRuntime(
        asyncio.get_running_loop(),
        config.discovery_backend,
        config.request_plane,
        event_plane=config.event_plane,
        response_plane=config.response_plane,
    )


async def open_runtime(config: Config, health: Health) -> Dynamo:
    _warn_of_liveness_overrides(config)
    runtime = await _connect(config, health)
    # A pod starts its engine only after /live has passed, so it cannot depend on the engine.
    runtime.set_health_status(True)
    endpoint = runtime.endpoint(config.endpoint_path)
    names = "dynamo_namespace", "dynamo_component", "dynamo_endpoint"
    labels = dict(zip(names, config.endpoint_path.split("."), strict=True))
    metrics = Metrics(
        labels, {"model": config.model_name, "role": config.disaggregation_mode.value}
    )
    endpoint.metrics.register_prometheus_expfmt_callback(metrics.render)
    return Dynamo(runtime, endpoint, metrics)


def _limit_requests(config: Config) -> None:
    """Dynamo opens an answer's TCP connection before we see its request. In a burst, only its own
    limit on requests is quick enough."""
    # The rest of the descriptors is for all that is no request.
    room = max(descriptors.limit() * 3 // 4 - 64, 8)
    if room >= _DYNAMOS_OWN_REQUEST_LIMIT or config.response_plane == "quic":
        return
    os.environ.setdefault("DYN_ENGINE_REQUEST_LIMIT", str(room))
    if config.request_plane == "nats":
        logger.warning(
            "with %d file descriptors, a burst of over %d requests can use them all up, since "
            "Dynamo holds back none on NATS; raise the hard limit, or use --request-plane tcp",
            descriptors.limit(),
            room,
        )


async def _connect(config: Config, health: Health) -> DistributedRuntime:
    """Dynamo would wait for its servers too, but with the interpreter locked. The probes would
    then go unanswered, and Kubernetes would restart the engine along with us."""
    # Dynamo's publisher writes the trace files, and reads only the variable.
    os.environ["DYN_FPM_TRACE"] = str(int(config.fpm_trace))
    _limit_requests(config)
    left_to_us = [name for name in _CONNECT_TIMEOUT_VARIABLES if not os.environ.get(name)]
    timeouts = itertools.chain(_CONNECT_TIMEOUTS_SECS, itertools.repeat(_CONNECT_TIMEOUTS_SECS[-1]))
    deadline = time.monotonic() + config.grpc_startup_deadline_secs
    while True:
        problem = await unreachable_server(config)
        pause = _RETRY_SECS
        if problem is None:
            os.environ.update(dict.fromkeys(left_to_us, str(next(timeouts))))
            try:
                runtime = create_runtime(config)
            except Exception as error:  # Dynamo raises plain ones
                if "timed out" not in str(error):
                    raise
                problem = (
                    f"Dynamo cannot connect ({printable(error, 200)}); check that server, and "
                    "ETCD_ENDPOINTS or NATS_SERVER with their credentials"
                )
                # Long enough for a probe to get through between two attempts.
                pause = 6 * _RETRY_SECS
            else:
                health.report(Check.DISCOVERY, None)
                return runtime
        if time.monotonic() > deadline:
            raise ConnectionError(f"{problem}, or raise --grpc-startup-deadline-secs")
        health.report(Check.DISCOVERY, problem)
        await asyncio.sleep(pause)


def _round_trip() -> "asyncio.Future[bool]":
    """Done as soon as one of the runtime's threads has run a task."""
    context = Context()
    context.stop_generating()
    return context.async_killed_or_stopped()


async def watch_descriptors(health: Health) -> None:
    """Runs until cancelled. Dynamo opens a connection for each answer, and says nothing to the
    client if it cannot."""
    good_ticks = _GOOD_TICKS
    while True:
        good_ticks = good_ticks + 1 if descriptors.are_free(_SPARE_DESCRIPTORS) else 0
        problem = descriptors.exhaustion() if good_ticks < _GOOD_TICKS else None
        health.report(Check.DESCRIPTORS, problem)
        await asyncio.sleep(_DESCRIPTOR_TICK_SECS)


async def watch_runtime(health: Health) -> None:
    """Runs until cancelled. It counts ticks, so that a pause of the whole process is no hang."""
    round_trip = _round_trip()
    hung_secs = 0.0
    while True:
        await asyncio.sleep(_TICK_SECS)
        problem = None
        if round_trip.done():
            round_trip = _round_trip()
        else:
            problem = "Dynamo's runtime has stopped running its tasks; restart the sidecar"
        if log_is_blocked():
            problem = (
                "nothing reads the sidecar's output, so Dynamo's runtime hangs when it logs; "
                "read it, or send it to a file"
            )
        hung_secs = hung_secs + _TICK_SECS if problem else 0.0
        health.report(Check.RUNTIME, problem if hung_secs >= _HUNG_AFTER_SECS else None)


def runtime_warning(config: Config, version: str) -> str | None:
    """Nothing reports the runtime's admission gate or turns it off, so its version must tell."""
    release = tuple(map(int, re.findall(r"\d+", version)[:2]))
    if config.disaggregation_mode is not Role.DECODE or release < (1, 7):
        return None
    return (
        f"ai-dynamo-runtime {version} may drop a cancelled request before this worker sees it, and "
        "its KV blocks then stay held until the prefill engine's timeout; run decode workers on "
        "1.6.1, or lower the engine's kv_transfer_timeout_ms"
    )


def _warn_of_liveness_overrides(config: Config) -> None:
    for name in ("canary_enabled", "endpoint_health_status"):
        if getattr(config, name):
            logger.warning(
                "%s makes /live on DYN_SYSTEM_PORT fail while the engine is away, which can "
                "deadlock a pod; unset it, or point the pod's probes at --probe-port",
                config.sources[name],
            )
