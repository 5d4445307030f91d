"""Runs the reporters that the switches ask for, anew for each engine."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable

from sidecar.common.tasks import cancel_all, spawn
from sidecar.config import Config
from sidecar.config.engine_args import speculation
from sidecar.dynamo_io.errors import DynamoError
from sidecar.dynamo_io.runtime import Endpoint
from sidecar.openengine.control import Control
from sidecar.openengine.settings import EngineSettings
from sidecar.telemetry.engine_metrics import EngineMetrics
from sidecar.telemetry.forward_pass import ForwardPassReporter
from sidecar.telemetry.load import LoadReporter
from sidecar.telemetry.metrics import ACCEPTANCE_LENGTH, Metrics
from sidecar.telemetry.progress import Progress

logger = logging.getLogger(__name__)

Report = Callable[[EngineSettings], Awaitable[None]]
_RESTART_SECS = 5


class Reporters:
    def __init__(
        self,
        config: Config,
        endpoint: Endpoint,
        control: Control,
        metrics: Metrics,
        open_calls: Callable[[], Iterable[Progress]],
    ) -> None:
        self._metrics = metrics
        self._reports: list[Report] = [LoadReporter(endpoint, control, metrics, open_calls).report]
        self._forward_pass: ForwardPassReporter | None = None
        self._tasks: list[asyncio.Future[None]] = []
        drafts = speculation(config.engine_config)
        if config.publishes_forward_passes:
            self._forward_pass = ForwardPassReporter(endpoint, open_calls, metrics, drafts)
            self._reports.append(self._forward_pass.report)
        if config.publish_metrics:
            engine_metrics = EngineMetrics(
                config.metrics_url, metrics.worker_labels, ACCEPTANCE_LENGTH if drafts else None
            )
            endpoint.add_metrics(engine_metrics.render)
            self._reports.append(engine_metrics.report)

    def count(self, call: Progress) -> None:
        _count_call(self._metrics, call)
        if self._forward_pass:
            self._forward_pass.ended.append(call)

    async def start(self, settings: EngineSettings) -> None:
        await self.stop()
        self._tasks = [spawn(_restart_on_error(report, settings)) for report in self._reports]

    async def stop(self) -> None:
        await cancel_all(self._tasks)


def _count_call(metrics: Metrics, call: Progress) -> None:
    if not call.tokens:
        return
    metrics.output_tokens.inc(call.tokens)
    metrics.first_token.observe(call.first_token_at - call.started_at)
    if (steps := call.tokens / call.choices - 1) >= 1:
        metrics.inter_token.observe((call.last_token_at - call.first_token_at) / steps)
    # The prefill has counted these already.
    if not call.is_decode:
        metrics.prompt_tokens.inc(call.prompt_tokens)
        metrics.cached_tokens.inc(call.cached_tokens)


async def _restart_on_error(report: Report, settings: EngineSettings) -> None:
    while True:
        try:
            await report(settings)
        except DynamoError as error:
            logger.warning("cannot publish metrics, and will try again: %s", error)
        await asyncio.sleep(_RESTART_SECS)
