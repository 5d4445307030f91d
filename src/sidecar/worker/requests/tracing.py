"""A request's spans, joined to Dynamo's trace.

Dynamo's own span calls do nothing for a handler like ours, so they go through OpenTelemetry's SDK.
All but the outermost are made at the request's end, from times that are kept anyway.
"""

import asyncio
import importlib
import os
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from sidecar.common import Role, SidecarError
from sidecar.worker.requests.request import Request

if TYPE_CHECKING:
    from opentelemetry.trace import Span

# Each protocol's name in the variables, and in its exporter's package.
_PROTOCOLS = {"grpc": "grpc", "http/protobuf": "http"}


class NoTracing(SidecarError):
    pass


def _protocol() -> str:
    names = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL"
    given = next(filter(None, map(os.environ.get, names)), "grpc").strip().lower()
    if given not in _PROTOCOLS:
        raise NoTracing(f"set {names[1]} to {' or '.join(_PROTOCOLS)}")
    return _PROTOCOLS[given]


class Tracer:
    """Owns the exporter and its thread. It reads the same variables as Dynamo's."""

    def __init__(self, role: Role) -> None:
        try:
            from opentelemetry import trace
            from opentelemetry.sdk.resources import Resource
            from opentelemetry.sdk.trace import TracerProvider
            from opentelemetry.sdk.trace.export import BatchSpanProcessor
            from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

            package = f"opentelemetry.exporter.otlp.proto.{_protocol()}.trace_exporter"
            exporter = importlib.import_module(package).OTLPSpanExporter()
        except ModuleNotFoundError:
            raise NoTracing("install the sidecar with its extra `tracing`") from None
        service = os.environ.get("OTEL_SERVICE_NAME") or "trtllm-sidecar"
        self._provider = TracerProvider(resource=Resource.create({"service.name": service}))
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._propagator = TraceContextTextMapPropagator()
        self._role = role
        self.api = trace
        self.start_span = self._provider.get_tracer("trtllm-sidecar").start_span

    def start(self, headers: Mapping[str, str]) -> "RequestSpan | None":
        """None if the request is in no trace, or in one that is not sampled."""
        parent = self._propagator.extract(headers)
        if not self.api.get_current_span(parent).get_span_context().trace_flags.sampled:
            return None
        role = {"sidecar.role": self._role.value}
        span = self.start_span("sidecar.request", parent, attributes=role)
        passed_on = dict(headers)
        self._propagator.inject(passed_on, self.api.set_span_in_context(span))
        return RequestSpan(self, span, passed_on)

    async def close(self) -> None:
        await asyncio.to_thread(self._provider.shutdown)


class RequestSpan:
    def __init__(self, tracer: Tracer, span: "Span", headers: Mapping[str, str]) -> None:
        # For the engine, whose own spans then come under this one.
        self.headers = headers
        self._tracer = tracer
        self._span = span
        self._clock_offset_ns = time.time_ns() - time.monotonic_ns()

    def end(self, request: Request) -> None:
        span = self._span
        span.set_attribute("sidecar.outcome", request.outcome)
        if request.handoff_outcome:
            span.set_attribute("sidecar.handoff", request.handoff_outcome)
        # Not for a refusal, whose text may quote the request.
        if request.outcome in ("failed", "interrupted"):
            span.set_status(self._tracer.api.StatusCode.ERROR, str(request.error or "") or None)
        if request.sent_at:
            self._add_call(request)
        span.end()

    def _add_call(self, call: Request) -> None:
        usage = {
            "gen_ai.usage.input_tokens": call.stream.prompt_tokens,
            "gen_ai.usage.output_tokens": call.tokens,
            "sidecar.cached_tokens": call.stream.cached_tokens,
        }
        whole = self._add("engine.generate", self._span, call.sent_at, call.answered_at, usage)
        # A decode leg's first token follows the transfer.
        wait = "engine.kv_transfer" if call.handoff else "engine.first_token"
        self._add(wait, whole, call.sent_at, call.first_token_at or call.answered_at)
        if call.last_token_at > call.first_token_at:
            self._add("engine.stream", whole, call.first_token_at, call.last_token_at)

    def _add(
        self, name: str, parent: "Span", start: float, end: float, attributes: Any = None
    ) -> "Span":
        span = self._tracer.start_span(
            name,
            self._tracer.api.set_span_in_context(parent),
            attributes=attributes,
            start_time=int(start * 1e9) + self._clock_offset_ns,
        )
        span.end(int(end * 1e9) + self._clock_offset_ns)
        return span
