"""Publishes estimated forward-pass metrics for Dynamo's planner."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Iterable

from sidecar.config.engine_args import Speculation
from sidecar.dynamo_io.publishers import StepPublisher
from sidecar.dynamo_io.runtime import Endpoint
from sidecar.openengine.settings import EngineSettings
from sidecar.telemetry.metrics import Metrics
from sidecar.telemetry.progress import Progress
from sidecar.telemetry.steps import Step, StepEstimator

logger = logging.getLogger(__name__)

_SAMPLE_SECS = 0.1
# After 1 s of silence Dynamo reports an idle engine, which a long prefill is not.
_KEEP_BUSY_SECS = 0.5
_MAX_ENDED = 16384


class ForwardPassReporter:
    def __init__(
        self,
        endpoint: Endpoint,
        open_calls: Callable[[], Iterable[Progress]],
        metrics: Metrics,
        speculation: Speculation | None,
    ) -> None:
        self.ended: deque[Progress] = deque(maxlen=_MAX_ENDED)
        self._endpoint = endpoint
        self._open_calls = open_calls
        self._metrics = metrics
        self._speculation = speculation

    async def report(self, settings: EngineSettings) -> None:
        """Runs until cancelled."""
        logger.info(
            "publishing forward-pass metrics; they are estimates from the streams, since the "
            "engine exposes no statistics of its steps"
        )
        ranks = settings.ranks
        publisher = StepPublisher(self._endpoint, ranks)
        interval = self._speculation.stream_interval if self._speculation else None
        estimators = [StepEstimator(interval) for _ in range(ranks)]
        published_at = [0.0] * ranks
        try:
            while True:
                await asyncio.sleep(_SAMPLE_SECS)
                running = _by_rank(self._open_calls(), ranks)
                ended = _by_rank(self.ended, ranks)
                self.ended.clear()
                now = time.monotonic()
                for rank, estimator in enumerate(estimators):
                    steps = estimator.sample(running[rank], ended[rank])
                    # The planner divides the step time by this.
                    if interval and steps and estimator.acceptance_length:
                        self._metrics.set_acceptance_length(rank, estimator.acceptance_length)
                    if estimator.load != Step() and now - published_at[rank] > _KEEP_BUSY_SECS:
                        steps = steps or [estimator.load]
                    for step in steps:
                        publisher.publish(rank, vars(step))
                        published_at[rank] = now
        finally:
            publisher.close()


def _by_rank(calls: Iterable[Progress], ranks: int) -> list[list[Progress]]:
    grouped: list[list[Progress]] = [[] for _ in range(ranks)]
    for call in calls:
        grouped[call.rank(ranks)].append(call)
    return grouped
