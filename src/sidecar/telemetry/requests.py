"""Counts a finished engine call."""

from sidecar.telemetry.metrics import Metrics
from sidecar.telemetry.progress import Progress


def count_call(metrics: Metrics, call: Progress) -> None:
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
