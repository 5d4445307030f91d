"""An engine's settings as the fake engine reports them, for tests that need no server."""

from dataclasses import replace

from sidecar.fake_engine import EngineOptions, control
from sidecar.openengine.handshake import EngineInfo
from sidecar.worker.config import parse_config
from sidecar.worker.engine_settings import effective_settings
from sidecar.worker.requests.egress import ResponseSink
from sidecar.worker.requests.request import Phase, Request


def settings_of(multimodal=False, **options):
    engine = EngineOptions(**options)
    facts = EngineInfo(control.server_info(engine, "id"), control.model_info(engine), "toy")
    flags = ["--grpc-endpoint=a:1", "--model-path=toy", f"--enable-multimodal={multimodal}"]
    return replace(effective_settings(parse_config(flags, {}), facts), ranks=engine.dp_size)


def request_for(plan, sink):
    """As if its call had just been sent."""
    request = Request(plan.request_id, plan.request_id, _USUAL, sink)
    request.expect(plan)
    request.phase = Phase.WAITING
    return request


_USUAL = settings_of()


class Collecting(ResponseSink):
    def __init__(self):
        super().__init__()
        self.chunks = []

    def put(self, chunk):
        self.chunks.append(chunk)
        return 0
