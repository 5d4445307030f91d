"""Keeps a recent copy of the engine's `trtllm_*` metrics, so that a scrape never waits on it."""

import asyncio
import logging
import re
import time
from collections.abc import Mapping

from sidecar.common import REPLY_SECS, printable
from sidecar.common.fetching import FetchFailed, fetch

logger = logging.getLogger(__name__)

_POLL_SECS = 1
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


def _fetch(url: str, ours: str | None, labels: Mapping[str, str]) -> str:
    return add_labels(engine_lines(fetch(url, timeout=REPLY_SECS), ours), labels)


class EngineMetrics:
    def __init__(self, url: str, labels: Mapping[str, str], ours: str | None = None) -> None:
        self._url = url
        self._labels = labels
        self._ours = ours
        self._text = ""
        self._fetched_at = 0.0

    def render(self) -> str:
        return self._text if time.monotonic() - self._fetched_at < REPLY_SECS else ""

    async def report(self, _engine: object) -> None:
        """Runs until cancelled."""
        failing = False
        while True:
            try:
                self._text = await asyncio.to_thread(_fetch, self._url, self._ours, self._labels)
                self._fetched_at = time.monotonic()
                failing = False
            except FetchFailed as error:
                if not failing:
                    logger.warning(
                        "no engine metrics at %s (%s); they need TensorRT-LLM 1.4 with "
                        "return_perf_metrics: true, and the right --engine-metrics-url",
                        *(self._url, printable(error, 200)),
                    )
                failing = True
            await asyncio.sleep(_POLL_SECS)
