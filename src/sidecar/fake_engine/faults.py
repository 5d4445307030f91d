"""Faults on demand. An injected fault applies to the next calls of its kind, in order.

A fault applies to the next `times` accepted requests, once `after_tokens` tokens have been sent. It
can be limited to prompts of at least `min_prompt_tokens`, to those with the token `prompt_has`, and
to a random `share` of them. A sidecar's test tokens take none. The kinds:

- `tokens`: Choice `index` gets `tokens` in place of the scripted ones.
- `delay_terminal`: The same, and the last message comes `seconds` late.
- `logprob`: Logprobs become `value`, such as `"-inf"` or `"nan"`.
- `stall`: Nothing is sent for `seconds`; with 0, until the call is cancelled.
- `cut`: Status OK without a terminal message. Any `tokens` come before that.
- `status`: The gRPC status `code`, with `message`.
- `error`: An error event with `code`, `message` and `retryable`.
- `abort`: A `CANCELLED` finish that nobody asked for.
- `crash`: The engine ends with `message`, in the step that runs the request.
- `batch_error`: That step fails every running request with `message`. Too many such errors end the
  engine, as in TensorRT-LLM.
- `hang`: That step never ends, and the engine still reports ready.
- `health_status`: The next `times` Health calls, up to 1,024, end with the gRPC status `code`.
- `oversized`: A message above 64 MiB.
- `malformed`: A message of `shape`: `no_event`, `missing_index`, `bad_index`, `missing_logprob`,
  `unspecified_finish`, `second_prompt`, `wrong_request_id`, `unexpected_prefill_ready` or
  `garbage_bytes`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

import grpc

from sidecar.openengine.v1 import error_pb2
from sidecar.openengine.v1 import generation_pb2 as pb

# These strike the whole engine.
STEP_KINDS = ("crash", "batch_error", "hang")
KINDS = (
    *STEP_KINDS,
    "tokens",
    "logprob",
    "stall",
    "delay_terminal",
    "cut",
    "status",
    "error",
    "abort",
    "malformed",
    "oversized",
    "health_status",
)
# Ways in which a whole engine answers wrongly, which `POST /condition` sets.
DAMAGES = ("", "nan", "one_token", "other_prompt", "other_cache")
SHAPES = (
    "no_event",
    "missing_index",
    "bad_index",
    "missing_logprob",
    "unspecified_finish",
    "second_prompt",
    "wrong_request_id",
    "unexpected_prefill_ready",
    "garbage_bytes",
)


@dataclass(frozen=True)
class Fault:
    kind: str
    after_tokens: int = 0
    times: int = 1
    tokens: Sequence[int] = ()
    index: int = 0
    seconds: float = 0.0
    code: str = "INTERNAL"
    message: str = "injected fault"
    retryable: bool = False
    shape: str = "no_event"
    value: str = "-inf"
    # With these, the fault lets other requests by, and waits for the next that fits.
    min_prompt_tokens: int = 0
    prompt_has: int | None = None
    share: float = 1.0

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise ValueError(f"kind must be one of {KINDS}, not {self.kind!r}")
        if self.shape not in SHAPES:
            raise ValueError(f"shape must be one of {SHAPES}, not {self.shape!r}")
        if self.kind.endswith("status") and self.code not in grpc.StatusCode.__members__:
            raise ValueError(f"{self.code!r} is not the name of a gRPC status")
        if self.kind == "error":
            error_pb2.ErrorCode.Value(f"ERROR_CODE_{self.code}")
        float(self.value)
        counts = (
            self.after_tokens,
            self.times - 1,
            self.index,
            self.min_prompt_tokens,
            *self.tokens,
        )
        if not all(isinstance(count, int) and count >= 0 for count in counts):
            raise ValueError("after_tokens, index and tokens are whole numbers; times starts at 1")
        if not self.seconds >= 0:
            raise ValueError("seconds must not be negative")
        if not 0 <= self.share <= 1:
            raise ValueError("share must be from 0 to 1")

    def fits(self, prompt: Sequence[int], dice: Random) -> bool:
        has_token = self.prompt_has is None or self.prompt_has in prompt
        return has_token and len(prompt) >= self.min_prompt_tokens and dice.random() < self.share


def broken_messages(fault: Fault, request_id: str) -> list[bytes]:
    """What a `malformed` or `oversized` fault puts on the wire."""
    response = pb.GenerateResponse(request_id=request_id)
    token = pb.TokenInfo(token_id=10, logprob=-1.0)
    match "oversized" if fault.kind == "oversized" else fault.shape:
        case "oversized":
            response.token.CopyFrom(pb.TokenOutput(output_index=0, text="x" * (65 << 20)))
        case "missing_index":
            response.token.tokens.append(token)
        case "bad_index":
            response.token.CopyFrom(pb.TokenOutput(output_index=4096, tokens=[token]))
        case "missing_logprob":
            response.token.output_index = 0
            response.token.tokens.add(token_id=10)
        case "unspecified_finish":
            response.finished.output_index = 0
        case "second_prompt":
            response.prompt.SetInParent()
            return [response.SerializeToString()] * 2
        case "wrong_request_id":
            response.request_id = "another-request"
            response.token.CopyFrom(pb.TokenOutput(output_index=0, tokens=[token]))
        case "unexpected_prefill_ready":
            response.prefill_ready.kv_session.session_id = "1"
        case "garbage_bytes":
            return [b"\xff\xff\xff"]
    return [response.SerializeToString()]
