"""Reading Prometheus' text format."""

from prometheus_client.parser import text_string_to_metric_families


def metric_in(text, name, **labels):
    """The sum of the matching samples, or None when there are none."""
    # Parsing a whole page takes 10 ms.
    lines = (line for line in text.splitlines() if line.startswith((f"{name} ", name + "{")))
    samples = (s for f in text_string_to_metric_families("\n".join(lines)) for s in f.samples)
    values = [sample.value for sample in samples if labels.items() <= sample.labels.items()]
    return sum(values) if values else None
