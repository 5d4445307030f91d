"""The sidecar's Prometheus metrics, which appear on Dynamo's /metrics."""

from prometheus_client import CollectorRegistry, Counter, disable_created_metrics, generate_latest


class Metrics:
    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        handoffs = Counter(
            "sidecar_handoffs", "KV handoffs by outcome", ["outcome"], registry=self.registry
        )
        self.handoffs = {
            outcome: handoffs.labels(outcome)
            for outcome in ("issued", "claimed", "released", "abandoned")
        }

    def render(self) -> str:
        return generate_latest(self.registry).decode()
