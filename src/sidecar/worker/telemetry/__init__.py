"""Passes on the engine's load, forward passes and metrics, as the switches ask."""

import asyncio
import logging
import math
import re
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import closing
from functools import partial

from sidecar.common import POLL_SECS, REPLY_SECS, printable
from sidecar.common.network import FetchFailed, fetch
from sidecar.common.tasks import cancel_all, every, spawn
from sidecar.dynamo_io.errors import DynamoError
from sidecar.dynamo_io.runtime import Endpoint, LoadPublisher, StepPublisher
from sidecar.openengine.control import ControlError
from sidecar.openengine.v1 import server_pb2
from sidecar.worker.config import Config
from sidecar.worker.engine_settings import EngineSettings
from sidecar.worker.metrics import ACCEPTANCE_LENGTH
from sidecar.worker.requests.open_requests import OpenRequests
from sidecar.worker.requests.request import Request
from sidecar.worker.telemetry.steps import Capacity, Step, StepEstimator

logger = logging.getLogger(__name__)

_NAME = r"trtllm_[A-Za-z0-9_:]*"
_LABEL = r'[A-Za-z_]\w*="(?:[^"\\\n]|\\[\\"n])*"'
_NUMBER = r"(?:[+-]?(?:[0-9]+(?:\.[0-9]*)?(?:[eE][+-]?[0-9]+)?|Inf)|NaN)"
# One bad line would make Prometheus drop the whole scrape, so only well-formed ones pass.
_WANTED_LINE = re.compile(
    rf"^(?:# HELP {_NAME} .*"
    rf"|# TYPE {_NAME} (?:counter|gauge|histogram|summary|untyped)"
    rf"|{_NAME}(?:\{{(?:{_LABEL}(?:,{_LABEL})*,?)?\}})? {_NUMBER}(?: -?[0-9]+)?)\n",
    re.MULTILINE | re.ASCII,
)
# A poll costs the sidecar about as much as 25 tokens.
_LOAD_POLL_SECS = 0.25
_SLOWEST_POLL_SECS = 2
# An older sample could keep requests from an engine that is no longer busy.
STALE_SECS = 5
_SAMPLE_SECS = 0.1


def engine_lines(exposition: bytes, ours: str | None = None) -> str:
    """Without the metric named `ours`, since a scrape may describe a name only once."""
    text = "".join(_WANTED_LINE.findall(exposition.decode(errors="replace")))
    return re.sub(rf"(?m)^(# \w+ )?{ours}[ {{].*\n", "", text) if ours else text


def add_labels(lines: str, labels: Mapping[str, str]) -> str:
    """By pattern, since parsing the whole page each second would hold up tokens."""
    for name, value in labels.items():
        escaped = value.replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")
        label = f'{name}="{escaped}"'.replace("\\", r"\\")
        lines = re.sub(rf'(?m)^({_NAME})(?!.*[{{,]{name}=")\{{', rf"\1{{{label},", lines)
        lines = re.sub(rf"(?m)^({_NAME}) ", rf"\1{{{label}}} ", lines)
    return lines


class EngineMetrics:
    """Keeps a recent copy of the engine's `trtllm_*` metrics, so that a scrape never waits."""

    def __init__(self, url: str, labels: Mapping[str, str], ours: str | None = None) -> None:
        self._url = url
        self._labels = labels
        self._ours = ours
        self._text = ""
        self._fetched_at = 0.0
        self._is_failing = False

    def render(self) -> str:
        return self._text if time.monotonic() - self._fetched_at < REPLY_SECS else ""

    async def scrape(self) -> None:
        try:
            self._text = await asyncio.to_thread(self._fetch)
            self._fetched_at = time.monotonic()
            self._is_failing = False
        except FetchFailed as error:
            if not self._is_failing:
                logger.warning(
                    "no engine metrics at %s (%s); they need TensorRT-LLM 1.4 with "
                    "return_perf_metrics: true, and the right --engine-metrics-url",
                    *(self._url, printable(error, 200)),
                )
            self._is_failing = True

    def _fetch(self) -> str:
        lines = engine_lines(fetch(self._url, timeout=REPLY_SECS), self._ours)
        return add_labels(lines, self._labels)


def _used_blocks(load: server_pb2.LoadInfo, ranks: int) -> Iterator[tuple[int, int, int]]:
    """Rank, used and total. A sum over several ranks says nothing of any one."""
    for entry in load.ranks:
        if entry.HasField("used_kv_blocks") and entry.data_parallel_rank < ranks:
            yield entry.data_parallel_rank, entry.used_kv_blocks, entry.total_kv_blocks
    if not load.ranks and ranks == 1 and load.HasField("used_kv_blocks"):
        yield 0, load.used_kv_blocks, load.total_kv_blocks


def _capacity_of(settings: EngineSettings) -> Capacity:
    told = settings.engine.server.capacity
    return Capacity(
        told.max_running_requests or math.inf,
        told.max_batched_tokens or math.inf,
        settings.kv_cache_tokens or math.inf,
    )


def _by_rank(calls: Iterable[Request], ranks: int) -> list[list[Request]]:
    grouped: list[list[Request]] = [[] for _ in range(ranks)]
    for call in calls:
        grouped[call.rank(ranks)].append(call)
    return grouped


class Reporters:
    """Owns a task for each report, on the event loop."""

    def __init__(self, config: Config, endpoint: Endpoint, requests: OpenRequests) -> None:
        self._endpoint = endpoint
        self._requests = requests
        self._metrics = metrics = requests.metrics
        self._load_publisher = LoadPublisher(endpoint)
        self._load_sampled_at: dict[int, float] = {}
        self._tasks: list[asyncio.Future[None]] = []
        self._reports: list[Callable[[EngineSettings], Awaitable[None]]] = [self._report_load]
        if config.publishes_forward_passes:
            self._reports.append(self._report_forward_passes)
        if config.publish_metrics:
            ours = ACCEPTANCE_LENGTH if config.engine_args.speculation else None
            engine_metrics = EngineMetrics(config.metrics_url, metrics.worker_labels, ours)
            endpoint.add_metrics(engine_metrics.render)
            self._reports.append(lambda _: every(1, engine_metrics.scrape))

    async def start(self, settings: EngineSettings) -> None:
        async def run(report: Callable[[EngineSettings], Awaitable[None]]) -> None:
            try:
                await report(settings)
            except DynamoError as error:
                logger.warning("cannot publish metrics, and will try again: %s", error)

        await self.stop()
        self._tasks = [spawn(every(STALE_SECS, partial(run, report))) for report in self._reports]

    async def stop(self) -> None:
        await cancel_all(self._tasks)

    async def _report_load(self, settings: EngineSettings) -> None:
        """The engine's KV load, for the frontend's busy threshold."""
        for rank in range(settings.ranks):
            self._metrics.set_blocks(rank, None, settings.blocks_per_rank)
        pause = _LOAD_POLL_SECS
        try:
            while True:
                fresh = await self._poll_load(settings)
                await self._expire_load(settings)
                pause = _LOAD_POLL_SECS if fresh else min(pause * 2, _SLOWEST_POLL_SECS)
                await asyncio.sleep(pause)
        finally:
            for rank in range(settings.ranks):
                self._metrics.set_blocks(rank, None, None)
            self._metrics.load_age.clear()

    async def _poll_load(self, settings: EngineSettings) -> bool:
        try:
            load = await self._requests.control.load(STALE_SECS)
        except ControlError as error:
            logger.debug("no load sample: %s", error)
            return False
        samples = list(_used_blocks(load, settings.ranks))
        for rank, used, total in samples:
            self._load_sampled_at[rank] = time.monotonic()
            self._metrics.set_blocks(rank, used, total or settings.blocks_per_rank)
            await self._load_publisher.publish(rank, settings.in_card_blocks(used))
        return bool(samples)

    async def _expire_load(self, settings: EngineSettings) -> None:
        block_size = settings.card_block_size or settings.block_size or 1
        for rank in self._load_sampled_at.keys() & range(settings.ranks):
            age = time.monotonic() - self._load_sampled_at[rank]
            self._metrics.load_age.labels(rank).set(age)
            if age > STALE_SECS:
                self._metrics.set_blocks(rank, None, settings.blocks_per_rank)
                # Dynamo cannot take a value back, and a stale "busy" would keep requests away.
                calls = _by_rank(self._requests.calls, settings.ranks)[rank]
                blocks = (
                    math.ceil((c.stream.prompt_tokens + c.tokens) / block_size) for c in calls
                )
                await self._load_publisher.publish(rank, sum(blocks))

    async def _report_forward_passes(self, settings: EngineSettings) -> None:
        """The engine's steps, for Dynamo's planner."""
        logger.info(
            "publishing forward-pass metrics; they are estimates from the streams, since the "
            "engine exposes no statistics of its steps"
        )
        ranks = settings.ranks
        speculation = settings.config.engine_args.speculation
        interval = speculation.stream_interval if speculation else None
        estimators = [StepEstimator(interval, _capacity_of(settings)) for _ in range(ranks)]
        published_at = [0.0] * ranks
        with closing(StepPublisher(self._endpoint, ranks)) as publisher:
            while True:
                await asyncio.sleep(_SAMPLE_SECS)
                running = _by_rank(self._requests.calls, ranks)
                ended = _by_rank(self._requests.past_calls, ranks)
                self._requests.past_calls.clear()
                now = time.monotonic()
                for rank, estimator in enumerate(estimators):
                    steps = estimator.sample(running[rank], ended[rank])
                    # The planner divides the step time by this.
                    if interval and steps and estimator.acceptance_length:
                        self._metrics.set_acceptance_length(rank, estimator.acceptance_length)
                    # After 1 s of silence Dynamo reports an idle engine, which a prefill is not.
                    if estimator.load != Step() and now - published_at[rank] > POLL_SECS:
                        steps = steps or [estimator.load]
                    for step in steps:
                        publisher.publish(rank, vars(step))
                        published_at[rank] = now
