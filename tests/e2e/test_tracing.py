"""Our spans, in the trace that Dynamo's frontend and runtime export."""

import secrets
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.collector import Collector, running_collector
from tests.support.stack import PYTHON
from tests.support.waiting import wait_until

WITHOUT_SDK = "import sys, sidecar.cli; sys.modules['opentelemetry'] = None; sidecar.cli.main()"


@pytest.fixture
def collector(stack):
    with running_collector() as collector:
        stack.variables |= {
            "OTEL_EXPORT_ENABLED": "1",
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.port}",
            "OTEL_BSP_SCHEDULE_DELAY": "100",
        }
        yield collector


def traced(frontend, sampled="01", **body):
    trace_id = secrets.token_hex(16)
    header = {"traceparent": f"00-{trace_id}-{secrets.token_hex(8)}-{sampled}"}
    return trace_id, frontend.post(headers=header, **{"prompt": [10, 11], "max_tokens": 5, **body})


def test_one_trace_runs_through_frontend_prefill_and_decode(stack, collector):
    stack.worker("prefill", step_ms=50, transfer_ms=200)
    decode = stack.worker("decode", step_ms=20)
    trace, _ = traced(stack.frontend().wait_ready())

    def both_legs():
        legs = collector.named("sidecar.request", trace)
        joined = [leg for leg in legs if "http-request" in collector.ancestors(leg)]
        return len(joined) == 2 and joined

    legs = wait_until(both_legs, "both legs, under the frontend's span")
    assert [list(leg.attributes.values()) for leg in legs] == [
        ["prefill", "completed", "issued"],
        ["decode", "completed", "claimed"],
    ]
    least_secs = {"engine.first_token": 0.04, "engine.kv_transfer": 0.2, "engine.stream": 0.03}
    for (name, secs), leg in zip(least_secs.items(), [legs[0], legs[1], legs[1]], strict=True):
        (span,) = collector.named(name, trace)
        assert list(collector.ancestors(span))[:2] == ["engine.generate", "sidecar.request"]
        assert leg.start - 0.01 <= span.start <= span.end - secs <= leg.end
    assert collector.named("engine.generate", trace)[1].attributes == {
        "gen_ai.usage.input_tokens": 2,
        "gen_ai.usage.output_tokens": 5,
        "sidecar.cached_tokens": 0,
    }
    passed_on = decode.engine.calls[-1]["metadata"]["traceparent"]
    assert passed_on.startswith(f"00-{trace}-{legs[1].span_id.hex()}")


def test_a_span_has_the_outcome_and_the_last_ones_leave_at_the_exit(stack, collector):
    worker = stack.worker(variables={"OTEL_BSP_SCHEDULE_DELAY": "600000"})
    frontend = stack.frontend().wait_ready()
    worker.engine.inject("error", message="CUDA error")
    failed, _ = traced(frontend)
    refused, _ = traced(frontend, prompt_logprobs=101)
    unsampled, _ = traced(frontend, sampled="00")
    worker.sidecar.signal()
    assert worker.sidecar.exit_code() == 0
    spans = [collector.named("sidecar.request", trace) for trace in (failed, refused)]
    assert [(s.attributes["sidecar.outcome"], "CUDA" in s.error) for (s,) in spans] == [
        ("failed", True),
        ("refused", False),
    ]
    assert collector.named("sidecar.request", unsampled) == []


def test_spans_leave_over_http_too(stack):
    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            if self.path == "/v1/traces":
                collector.Export(ExportTraceServiceRequest.FromString(body), None)
            self.send_response(200)
            self.end_headers()

    collector = Collector()
    with HTTPServer(("127.0.0.1", 0), Receiver) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        stack.variables |= {
            "OTEL_EXPORT_ENABLED": "1",
            "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "OTEL_BSP_SCHEDULE_DELAY": "100",
        }
        stack.worker()
        trace, _ = traced(stack.frontend().wait_ready())
        wait_until(lambda: collector.named("engine.generate", trace), "our span")
        server.shutdown()


def test_without_the_sdk_it_serves_and_warns_only_if_spans_are_asked_for(stack, collector):
    asked = stack.worker(program=(PYTHON, "-c", WITHOUT_SDK))
    off = stack.worker(program=(PYTHON, "-c", WITHOUT_SDK), variables={"OTEL_EXPORT_ENABLED": "0"})
    stack.frontend().wait_for_workers([asked.engine, off.engine])
    assert ["extra `tracing`" in str(w.status["warnings"]) for w in (asked, off)] == [True, False]
