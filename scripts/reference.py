"""Rewrites the manual's tables of settings and metrics from the code."""

import re
from collections.abc import Iterator
from pathlib import Path

from prometheus_client.metrics import MetricWrapperBase

from sidecar.worker.config import OTHER_FLAGS, OTHER_VARIABLES, SETTINGS, flag_of
from sidecar.worker.metrics import Metrics

FOLDER = Path(__file__).parents[1] / "docs/reference"
# Each heading, by the first setting under it.
HEADINGS = {
    "grpc_endpoint": "Required",
    "namespace": "The worker's place in Dynamo",
    "grpc_connections": "The connection to the engine",
    "revision": "The model",
    "disaggregation_mode": "Role and routing",
    "kv_transfer_timeout_secs": "Handoffs",
    "publish_kv_events": "The engine's config and KV events",
    "publish_metrics": "Metrics",
    "probe_port": "Health",
    "drain_grace_secs": "Drain",
    "topology_enabled": "Topology",
}


def _row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def _head(*titles: str) -> str:
    return f"{_row(*titles)}\n|{'---|' * len(titles)}"


def _code(*names: str | None, between: str = "<br>") -> str:
    return between.join(f"`{name}`" for name in names if name)


def settings() -> Iterator[str]:
    for name, setting in SETTINGS.items():
        if name in HEADINGS:
            yield f"\n## {HEADINGS[name]}\n\n{_head('Flag and variable', 'Default', 'Meaning')}"
        about = setting.about[0].upper() + setting.about[1:]
        # A list of values keeps their spelling.
        if re.match(r"\S+(, \S+)* or \S+($|,)|\S+, or |false ", setting.about):
            about = setting.about
        if others := _code(OTHER_FLAGS.get(name), OTHER_VARIABLES.get(name), between=", "):
            about += f". Also spelled {others}"
        names = _code(flag_of(name) if setting.has_flag else None, setting.variable)
        yield _row(names, _code(setting.default), about)


def metrics() -> Iterator[str]:
    yield _head("Metric", "Labels", "Holds")
    # The library has no public list of a registry's metrics with their labels.
    for metric in Metrics().registry._collector_to_names:
        assert isinstance(metric, MetricWrapperBase)
        (family,) = metric.describe()
        name = family.name + "_total" * (family.type == "counter")
        about = family.documentation + " (histogram)" * (family.type == "histogram")
        yield _row(_code(name), _code(*metric._labelnames, between=", "), about)


def pages() -> Iterator[tuple[Path, str]]:
    """Each page's path, and its text as it should be."""
    for name, lines in (("configuration.md", settings()), ("metrics.md", metrics())):
        before, start, rest = (FOLDER / name).read_text().partition("<!-- generated -->")
        table = "\n".join(lines).strip()
        yield FOLDER / name, f"{before}{start}\n\n{table}\n\n{rest[rest.index('<!-- end -->') :]}"


if __name__ == "__main__":
    for path, text in pages():
        path.write_text(text)
