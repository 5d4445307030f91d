"""Opens Dynamo's runtime, with our metrics on its /metrics."""

import asyncio
import logging
import os
from dataclasses import dataclass

from dynamo._core import DistributedRuntime, Endpoint

from sidecar.config import Config
from sidecar.telemetry.metrics import Metrics

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Dynamo:
    runtime: DistributedRuntime
    endpoint: Endpoint
    metrics: Metrics


def open_runtime(config: Config) -> Dynamo:
    _warn_of_liveness_overrides(config)
    # Dynamo's publisher writes the trace files, and reads only the variable.
    os.environ["DYN_FPM_TRACE"] = str(int(config.fpm_trace))
    runtime = DistributedRuntime(
        asyncio.get_running_loop(),
        config.discovery_backend,
        config.request_plane,
        event_plane=config.event_plane,
        response_plane=config.response_plane,
    )
    # A pod starts its engine only after /live has passed, so it cannot depend on the engine.
    runtime.set_health_status(True)
    endpoint = runtime.endpoint(config.endpoint_path)
    names = "dynamo_namespace", "dynamo_component", "dynamo_endpoint"
    labels = dict(zip(names, config.endpoint_path.split("."), strict=True))
    metrics = Metrics({**labels, "model": config.model_name})
    endpoint.metrics.register_prometheus_expfmt_callback(metrics.render)
    return Dynamo(runtime, endpoint, metrics)


def _warn_of_liveness_overrides(config: Config) -> None:
    for name in ("canary_enabled", "endpoint_health_status"):
        if getattr(config, name):
            logger.warning(
                "%s makes /live on DYN_SYSTEM_PORT fail while the engine is away, which can "
                "deadlock a pod; unset it, or point the pod's probes at --probe-port",
                config.sources[name],
            )
