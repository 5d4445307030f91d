"""Publishes the engine's load and forward passes, as the switches ask, anew for each engine."""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator

from sidecar.common.tasks import cancel_all, spawn
from sidecar.dynamo_io.errors import DynamoError
from sidecar.dynamo_io.publishers import LoadPublisher, StepPublisher
from sidecar.dynamo_io.runtime import Endpoint
from sidecar.openengine.control import Control, ControlError
from sidecar.openengine.v1 import server_pb2
from sidecar.worker.config import Config
from sidecar.worker.config.engine_args import Speculation
from sidecar.worker.engine_settings import EngineSettings
from sidecar.worker.metrics import ACCEPTANCE_LENGTH, Metrics
from sidecar.worker.telemetry.engine_metrics import EngineMetrics
from sidecar.worker.telemetry.progress import Progress
from sidecar.worker.telemetry.steps import Capacity, Step, StepEstimator

logger = logging.getLogger(__name__)

# A poll costs the sidecar about as much as 25 tokens.
_LOAD_POLL_SECS = 0.25
_SLOWEST_POLL_SECS = 2
# An older sample could keep requests from an engine that is no longer busy.
STALE_SECS = 5
_SAMPLE_SECS = 0.1
# After 1 s of silence Dynamo reports an idle engine, which a long prefill is not.
_KEEP_BUSY_SECS = 0.5
_MAX_ENDED = 16384
Report = Callable[[EngineSettings], Awaitable[None]]


def _used_blocks(load: server_pb2.LoadInfo, ranks: int) -> Iterator[tuple[int, int, int]]:
    """Rank, used and total. A sum over several ranks says nothing of any one."""
    for entry in load.ranks:
        if entry.HasField("used_kv_blocks") and entry.data_parallel_rank < ranks:
            yield entry.data_parallel_rank, entry.used_kv_blocks, entry.total_kv_blocks
    if not load.ranks and ranks == 1 and load.HasField("used_kv_blocks"):
        yield 0, load.used_kv_blocks, load.total_kv_blocks


class LoadReporter:
    """Polls the engine's KV load, for the frontend's busy threshold."""

    def __init__(
        self,
        endpoint: Endpoint,
        control: Control,
        metrics: Metrics,
        open_calls: Callable[[], Iterable[Progress]],
    ) -> None:
        self._control = control
        self._metrics = metrics
        self._open_calls = open_calls
        self._publisher = LoadPublisher(endpoint)
        self._sampled_at: dict[int, float] = {}

    async def report(self, settings: EngineSettings) -> None:
        """Runs until cancelled."""
        for rank in range(settings.ranks):
            self._metrics.set_blocks(rank, None, settings.blocks_per_rank)
        pause = _LOAD_POLL_SECS
        try:
            while True:
                fresh = await self._poll(settings)
                await self._expire(settings)
                pause = _LOAD_POLL_SECS if fresh else min(pause * 2, _SLOWEST_POLL_SECS)
                await asyncio.sleep(pause)
        finally:
            for rank in range(settings.ranks):
                self._metrics.set_blocks(rank, None, None)
            self._metrics.load_age.clear()

    async def _poll(self, settings: EngineSettings) -> bool:
        try:
            load = await self._control.load(STALE_SECS)
        except ControlError as error:
            logger.debug("no load sample: %s", error)
            return False
        samples = list(_used_blocks(load, settings.ranks))
        for rank, used, total in samples:
            self._sampled_at[rank] = time.monotonic()
            self._metrics.set_blocks(rank, used, total or settings.blocks_per_rank)
            await self._publisher.publish(rank, settings.in_card_blocks(used))
        return bool(samples)

    async def _expire(self, settings: EngineSettings) -> None:
        for rank, sampled_at in self._sampled_at.items():
            if rank >= settings.ranks:
                continue
            self._metrics.load_age.labels(rank).set(age := time.monotonic() - sampled_at)
            if age > STALE_SECS:
                self._metrics.set_blocks(rank, None, settings.blocks_per_rank)
                # Dynamo cannot take a value back, and a stale "busy" would keep requests away.
                await self._publisher.publish(rank, self._estimate(rank, settings))

    def _estimate(self, rank: int, settings: EngineSettings) -> int:
        calls = (call for call in self._open_calls() if call.rank(settings.ranks) == rank)
        block_size = settings.card_block_size or settings.block_size or 1
        return sum(math.ceil((call.prompt_tokens + call.tokens) / block_size) for call in calls)


class ForwardPassReporter:
    """Estimates the engine's steps, for Dynamo's planner."""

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
        estimators = [StepEstimator(interval, _capacity_of(settings)) for _ in range(ranks)]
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


def _capacity_of(settings: EngineSettings) -> Capacity:
    told = settings.engine.server.capacity
    return Capacity(
        told.max_running_requests or math.inf,
        told.max_batched_tokens or math.inf,
        (settings.blocks_per_rank or 0) * (settings.block_size or 0) or math.inf,
    )


def _by_rank(calls: Iterable[Progress], ranks: int) -> list[list[Progress]]:
    grouped: list[list[Progress]] = [[] for _ in range(ranks)]
    for call in calls:
        grouped[call.rank(ranks)].append(call)
    return grouped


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
        drafts = config.engine_args.speculation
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
        metrics.secs_without_token += time.monotonic() - call.started_at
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
        await asyncio.sleep(STALE_SECS)
