"""Turns the benchmark's samples into rows, a table and a chart."""

import os
import platform
import re
from dataclasses import dataclass
from operator import sub, truediv
from pathlib import Path
from statistics import median

from benchmarks.workloads import LONG_PROMPTS
from sidecar.fake_engine import EngineOptions, control


@dataclass(frozen=True)
class Figure:
    title: str
    target: float | None = None
    more_is_better: bool = False
    # The target is a difference, not a ratio.
    by_difference: bool = False
    # A bound on our own figure, in place of a target.
    at_most: float | None = None


_PROMPT_COSTS = (
    ("first_token", "first token", "ms"),
    ("cpu", "CPU", "ms"),
    ("memory", "added memory", "MB"),
)
FIGURES = {
    "cpu_per_token": Figure("CPU per token, µs", 1.3),
    "cpu_per_token_stack": Figure("The same, with engine and frontend, µs", 1),
    "cpu_per_token_4": Figure("CPU per token at 4 tokens a message, µs"),
    "cpu_per_token_20": Figure("CPU per token at 20 tokens a message, µs", 1.6),
    "cpu_per_token_logprobs": Figure("CPU per token with 5 logprobs, µs", 2),
    "cpu_per_request_64": Figure("CPU per request, 64-token prompt, µs", 2),
    "cpu_per_request_8000": Figure("CPU per request, 8,000-token prompt, µs", 2),
    "ceiling_1": Figure("Ceiling at 1 token a message, tokens a second", 1.7, more_is_better=True),
    "ceiling_cpu_1": Figure("CPU per token there, µs"),
    "ceiling_event_1": Figure("Tokens in a client's event there"),
    "ceiling_4": Figure("Ceiling at 4 tokens a message", more_is_better=True),
    "ceiling_cpu_4": Figure("CPU per token there, µs"),
    "ceiling_event_4": Figure("Tokens in a client's event there"),
    "ceiling_20": Figure("Ceiling at 20 tokens a message", 1, more_is_better=True),
    "ceiling_cpu_20": Figure("CPU per token there, µs"),
    "ceiling_event_20": Figure("Tokens in a client's event there"),
    "tokens_per_second": Figure("Unpaced tokens a second", more_is_better=True),
    "cpu_per_token_unpaced": Figure("CPU per token, unpaced, µs"),
    "first_token_p50": Figure("First token p50, ms", 0.4, by_difference=True),
    "inter_token_p99": Figure("Inter-token p99, ms", 1.1),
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


def _against(figure, ours, theirs):
    """The median over the rounds, each compared within itself."""
    if figure.by_difference:
        return median(map(sub, ours, theirs))
    return median(map(truediv, ours, theirs)) if all(theirs) and figure.at_most is None else None


def _row(key, figure, runs):
    middles = {name: median(values) for name, values in runs.items()}
    rusts = [name for name in runs if name.startswith("rust")]
    best = (max if figure.more_is_better else min)(rusts, key=middles.get)
    against = _against(figure, runs["ours"], runs[best])
    default = _against(figure, runs["ours"], runs["rust"])
    further = [name for name in runs if name != "ours" and name not in rusts]
    met = None
    if figure.at_most is not None:
        met = max(runs["ours"]) <= figure.at_most
    elif figure.target:
        met = default >= figure.target if figure.more_is_better else default <= figure.target
    return {
        "key": key,
        "medians": middles,
        "ranges": {name: (min(values), max(values)) for name, values in runs.items()},
        "best": best,
        "against_default": default,
        "against_best": against,
        "against_others": {name: _against(figure, runs["ours"], runs[name]) for name in further},
        "met": met,
    }


def rows_of(samples):
    return [_row(key, figure, samples[key]) for key, figure in FIGURES.items() if key in samples]


def _number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _cell(row, name):
    if name not in row["medians"]:
        return ""
    low, high = map(_number, row["ranges"][name])
    return _number(row["medians"][name]) + (f" ({low} to {high})" if low != high else "")


def _cells(row, further):
    figure, best = FIGURES[row["key"]], row["best"]
    form = "{:+.2f}" if figure.by_difference else "{:.2f}x"
    ratios = (row["against_default"], row["against_best"])
    target = form.format(figure.target) if figure.target else figure.at_most
    cells = {
        "Median (range)": figure.title,
        "Ours": _cell(row, "ours"),
        "Rust": _cell(row, "rust"),
        "Rust's best": "same" if best == "rust" else _cell(row, best) + best.removeprefix("rust"),
        "Ours to Rust, to its best": ", ".join(form.format(r) for r in ratios if r is not None),
        "Target": "" if target is None else f"{target}: {'met' if row['met'] else 'missed'}",
    }
    for name in further:
        ratio = row["against_others"].get(name)
        cells[name.capitalize()] = _cell(row, name)
        cells[f"Ours to {name}"] = "" if ratio is None else form.format(ratio)
    return cells


def table(rows):
    further = sorted({name for row in rows for name in row["against_others"]})
    cells = [_cells(row, further) for row in rows]
    lines = [cells[0], ["---"] * len(cells[0]), *(row.values() for row in cells)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def draw(rows, samples, path):
    from matplotlib import rcParams
    from matplotlib.figure import Figure as Canvas

    if not (rows := [row for row in rows if FIGURES[row["key"]].target]):
        return
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "bench", "font.size": 9})
    canvas = Canvas(figsize=(9, 1.5 * -(-len(rows) // 2)), layout="constrained")
    for place, row in enumerate(rows, start=1):
        axes, figure = canvas.add_subplot(-(-len(rows) // 2), 2, place), FIGURES[row["key"]]
        bars = {"Rust at its best": row["best"], "Rust": "rust", "Ours": "ours"}
        middles = [row["medians"][name] for name in bars.values()]
        axes.barh(list(bars), middles, color=["#b8bcc2", "#b8bcc2", "#2f7ed8"])
        for height, name in enumerate(bars.values()):
            values = samples[row["key"]][name]
            axes.plot(values, [height] * len(values), "k|", markersize=5)
        better = "more" if figure.more_is_better else "less"
        axes.set_title(f"{figure.title} ({better} is better)", loc="left", fontsize=9)
        axes.spines[["top", "right"]].set_visible(False)
    canvas.savefig(path, metadata={"Date": None, "Creator": None})
