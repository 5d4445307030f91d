"""The test token, which shows that an idle engine still works.

The engine's own inference probe sends an unsalted prompt that can kill an attention-DP rank.
"""

import asyncio
import secrets

from sidecar.openengine.pool import Pool
from sidecar.openengine.settings import EngineSettings
from sidecar.serving.egress import DiscardingSink
from sidecar.serving.request import Request
from sidecar.translate.dynamo_request import read_request
from sidecar.translate.errors import ErrorKind, RequestError
from sidecar.translate.request import draft_request
from sidecar.translate.stream import AnswerStream

# One greedy token, which every role runs whole, so that no KV session is made.
PROBE_REQUEST = {
    "token_ids": [10],
    "stop_conditions": {"max_tokens": 1},
    "sampling_options": {"temperature": 0},
    "_HEALTH_CHECK": True,
}


async def make_test_token(pool: Pool, settings: EngineSettings, timeout_secs: float) -> None:
    """Raises RequestError if the engine makes none. It counts in no metric and holds no drain."""
    request_id = f"health-{secrets.token_hex(8)}"
    plan = draft_request(read_request(PROBE_REQUEST), request_id, settings, {}).plan()
    request = Request(AnswerStream(plan.expectation), DiscardingSink())
    request.start(pool, plan, abort=lambda: None)
    try:
        await asyncio.wait_for(request.answered.wait(), timeout_secs)
    except asyncio.TimeoutError:
        raise RequestError(ErrorKind.TIMED_OUT, f"none came in {timeout_secs:g} s") from None
    finally:
        request.cancel()
    if request.error:
        raise request.error
