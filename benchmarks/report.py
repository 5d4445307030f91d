"""Turns the benchmark's samples into rows, a table and a chart."""

import os
import platform
import re
from dataclasses import dataclass
from operator import truediv
from pathlib import Path
from statistics import median

from benchmarks.workloads import LOADS, LONG_PROMPTS
from sidecar.fake_engine import EngineOptions, control


@dataclass(frozen=True)
class Figure:
    title: str
    target: float | None = None
    more_is_better: bool = False
    # A bound on our own figure, in place of a target.
    at_most: float | None = None


def _with_frontend(key, title, target=None):
    return {key: Figure(title, target), f"{key}_both": Figure("The same with the frontend")}


_PROMPT_COSTS = (
    ("first_token", "first token", "ms"),
    ("cpu", "CPU", "ms"),
    ("memory", "added memory", "MB"),
)
FIGURES = {
    **_with_frontend("cpu_per_token", "CPU per token at 1 token a message, µs", 1.2),
    **_with_frontend("cpu_per_token_20", "CPU per token at 20 a message, µs", 1.5),
    **_with_frontend("cpu_per_token_logprobs", "CPU per token with 5 logprobs, µs"),
    **_with_frontend("cpu_per_request_64", "CPU per request, 64-token prompt, µs", 1.9),
    **_with_frontend("cpu_per_request_8000", "CPU per request, 8,000-token prompt, µs", 1.9),
    "ceiling_1": Figure("Ceiling at 1 token a message, tokens a second", 2.5, more_is_better=True),
    "ceiling_event_1": Figure("Tokens in a client's event there"),
    "ceiling_20": Figure("Ceiling at 20 tokens a message", 1.3, more_is_better=True),
    "ceiling_event_20": Figure("Tokens in a client's event there"),
    "first_token_p50": Figure("First token, one request at a time, ms"),
    **{f"first_token_at_{n}": Figure(f"First token at {n}% of Rust's ceiling, ms") for n in LOADS},
    "inter_token_p99": Figure("Inter-token p99 with 128 streams, ms", 1.1),
    **{f"inter_token_p99_at_{n}": Figure(f"Inter-token p99 at {n}%, ms", 1.1) for n in LOADS},
    "inter_token_p99_agent": Figure("Inter-token p99 beside an agent, ms", 1.1),
    "agent_turn": Figure("That agent's turn, ms"),
    "burst_refused": Figure("Refused of 2,048 at once", at_most=0),
    "burst_memory": Figure("Memory with 2,048 open, MB", 1.3),
    **{
        f"{key}_{length}": Figure(f"{length:,}-token prompt: {title}, {unit}")
        for key, title, unit in _PROMPT_COSTS
        for length in LONG_PROMPTS
    },
    **{
        f"{key}_growth": Figure(f"Ten times the prompt: {title}, times", at_most=15)
        for key, title, _ in _PROMPT_COSTS
    },
    "aiperf_tokens_per_second": Figure("aiperf: tokens a second", more_is_better=True),
    "aiperf_first_token_p50": Figure("aiperf: first token p50, ms", 1.2),
    "aiperf_inter_token_p99": Figure("aiperf: a request's mean inter-token time, p99, ms"),
}


def machine():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores = len(os.sched_getaffinity(0))
    processor = model[1] if model else platform.machine()
    engine = control.server_info(EngineOptions(), "").engine_version
    return f"{cores} cores of {processor}, Python {platform.python_version()}, engine {engine}"


def _ratios(figure, ours, theirs):
    """Each round is compared within itself."""
    return list(map(truediv, ours, theirs)) if all(theirs) and figure.at_most is None else []


def _row(key, figure, runs):
    ratios = {name: _ratios(figure, runs["ours"], runs[name]) for name in runs if name != "ours"}
    met = None
    if figure.at_most is not None:
        met = max(runs["ours"]) <= figure.at_most
    elif figure.target:
        ratio = median(ratios["rust"])
        met = ratio >= figure.target if figure.more_is_better else ratio <= figure.target
    return {"key": key, "values": runs, "ratios": ratios, "met": met}


def rows_of(samples):
    return [_row(key, figure, samples[key]) for key, figure in FIGURES.items() if key in samples]


def _number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _cell(values):
    if not values:
        return ""
    low, high = _number(min(values)), _number(max(values))
    return _number(median(values)) + (f" ({low} to {high})" if low != high else "")


def _cells(row, others):
    figure = FIGURES[row["key"]]
    cells = {"Median (range)": figure.title, "Ours": _cell(row["values"]["ours"])}
    for name in others:
        cells[name.capitalize()] = _cell(row["values"].get(name))
        cells[f"Ours to {name}"] = _cell(row["ratios"].get(name))
    target = figure.target or figure.at_most
    verdict = "" if target is None else f"{target}: {'met' if row['met'] else 'missed'}"
    return cells | {"Target": verdict}


def table(rows):
    others = dict.fromkeys(["rust", *(name for row in rows for name in row["ratios"])])
    cells = [_cells(row, others) for row in rows]
    lines = [cells[0], ["---"] * len(cells[0]), *(row.values() for row in cells)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def draw(rows, path):
    from matplotlib import rcParams
    from matplotlib.figure import Figure as Canvas

    if not (rows := [row for row in rows if FIGURES[row["key"]].target]):
        return
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "bench", "font.size": 9})
    canvas = Canvas(figsize=(9, 1.1 * -(-len(rows) // 2)), layout="constrained")
    for place, row in enumerate(rows, start=1):
        axes, figure = canvas.add_subplot(-(-len(rows) // 2), 2, place), FIGURES[row["key"]]
        bars = {"Rust": "rust", "Ours": "ours"}
        middles = [median(row["values"][name]) for name in bars.values()]
        axes.barh(list(bars), middles, color=["#b8bcc2", "#2f7ed8"])
        for height, name in enumerate(bars.values()):
            values = row["values"][name]
            axes.plot(values, [height] * len(values), "k|", markersize=5)
        better = "more" if figure.more_is_better else "less"
        axes.set_title(f"{figure.title} ({better} is better)", loc="left", fontsize=9)
        axes.spines[["top", "right"]].set_visible(False)
    canvas.savefig(path, metadata={"Date": None, "Creator": None})
