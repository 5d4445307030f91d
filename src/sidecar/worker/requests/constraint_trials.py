"""On a decode worker: tries each new constraint in a request of its own.

One that does not compile fails such a request alone, but on a decode leg it ends the engine. And
the prefill proves nothing: it may have another xgrammar, or speculation that hides the failure.
"""

import asyncio
import hashlib
from collections import OrderedDict

from sidecar.common.tasks import spawn
from sidecar.openengine.v1 import generation_pb2 as pb
from sidecar.worker.engine_settings import EngineSettings
from sidecar.worker.requests.egress import ResponseSink
from sidecar.worker.requests.inflight import InFlight, draft_probe
from sidecar.worker.requests.request import Request
from sidecar.worker.translate.errors import RequestError
from sidecar.worker.translate.stream import AnswerStream

_REMEMBERED = 4096

Trial = asyncio.Future[RequestError | None]


class ConstraintTrials:
    """It runs on the event loop. The engine keeps what it has compiled, so a trial costs a step."""

    def __init__(self, inflight: InFlight) -> None:
        self._inflight = inflight
        # Each by a hash of the engine's id and the constraint.
        self._passed: OrderedDict[bytes, None] = OrderedDict()
        self._open: dict[bytes, Trial] = {}

    def needed_for(self, message: pb.GenerateRequest, settings: EngineSettings) -> Trial | None:
        """It gives the error, if there is one. Requests with the same constraint share it."""
        if not message.guided.WhichOneof("guide"):
            return None
        engine_id = settings.engine.server.instance_id.encode()
        key = hashlib.sha256(engine_id + message.guided.SerializeToString()).digest()
        if key in self._passed:
            self._passed.move_to_end(key)
            return None
        if key not in self._open:
            self._open[key] = spawn(self._try(key, message.guided, settings))
        return self._open[key]

    async def _try(
        self, key: bytes, guided: pb.GuidedDecoding, settings: EngineSettings
    ) -> RequestError | None:
        draft = draft_probe(settings)
        draft.message.guided.CopyFrom(guided)
        request = Request(AnswerStream(draft.expectation), ResponseSink())
        self._inflight.start(request, draft.plan())
        await request.answered.wait()
        del self._open[key]
        if not request.error:
            self._passed[key] = None
            if len(self._passed) > _REMEMBERED:
                self._passed.popitem(last=False)
        return request.error
