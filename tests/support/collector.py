"""Takes spans over OTLP, with OpenTelemetry's own service definition."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc


@dataclass
class Span:
    name: str
    trace_id: str
    span_id: bytes
    parent_id: bytes
    start: float
    end: float
    attributes: dict
    error: str


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = []

    def Export(self, request, context):
        scopes = (scope for resource in request.resource_spans for scope in resource.scope_spans)
        for span in (span for scope in scopes for span in scope.spans):
            values = {pair.key: pair.value.ListFields()[0][1] for pair in span.attributes}
            ids = span.trace_id.hex(), span.span_id, span.parent_span_id
            times = span.start_time_unix_nano / 1e9, span.end_time_unix_nano / 1e9
            self.spans.append(Span(span.name, *ids, *times, values, span.status.message))
        return trace_service_pb2.ExportTraceServiceResponse()

    def named(self, name, trace_id):
        found = (s for s in self.spans if (s.name, s.trace_id) == (name, trace_id))
        return sorted(found, key=lambda span: span.start)

    def ancestors(self, span):
        by_id = {known.span_id: known for known in self.spans}
        while span := by_id.get(span.parent_id):
            yield span.name


@contextmanager
def running_collector():
    collector = Collector()
    server = grpc.server(ThreadPoolExecutor(2))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, server)
    collector.port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield collector
    finally:
        server.stop(0)
