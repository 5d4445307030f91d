"""The error table: what each gRPC status and engine error becomes. docs/errors.md shows it."""

from enum import Enum
from typing import Any

from sidecar.openengine.v1 import error_pb2
from sidecar.text import printable


class Verdict(Enum):
    """Dynamo's type for an error, its HTTP status, and whether the frontend migrates it."""

    REJECTED = ("Backend.InvalidArgument", 400, False)
    # StreamIncomplete would also migrate, but the frontend then shuns the worker for 5 s.
    INCOMPLETE = ("Backend.Disconnected", 503, True)
    UNREACHABLE = ("Backend.CannotConnect", 503, True)
    # The frontend shuns the worker after these two, so that no retry comes back to it.
    ENGINE_DOWN = ("CannotConnect", 503, True)
    SHUTTING_DOWN = ("Backend.EngineShutdown", 503, True)
    TIMED_OUT = ("Backend.ConnectionTimeout", 504, True)
    OVERLOADED = ("WorkerOverloaded", 529, True)
    STALLED = ("ResourceExhausted", 529, False)
    FAILED = ("Backend.Unknown", 500, False)

    def __init__(self, dynamo_error: str, http_status: int, migrates: bool) -> None:
        self.dynamo_error, self.http_status, self.migrates = dynamo_error, http_status, migrates


class Failure(Exception):
    """Ends one request. The text is safe to log, and for REJECTED to show to the client."""

    def __init__(self, verdict: Verdict, message: str, *, may_be_fatal: bool = False) -> None:
        super().__init__(printable(message, 1000))
        self.verdict = verdict
        # A dying engine fails its requests with the same code as a healthy one does.
        self.may_be_fatal = may_be_fatal

    def as_chunk(self) -> dict[str, Any]:
        """The stream's last item. Raising instead would make Dynamo print a traceback outside
        its log, and no exception class gives both the overload status and a migration."""
        family, _, name = self.verdict.dynamo_error.rpartition(".")
        error = {"error_type": {family: name} if family else name, "message": str(self)}
        if self.verdict is Verdict.REJECTED:
            error["public"] = {"type": "message", "message": str(self)}
        return {"_dynamo_annotated": True, "event": "error", "error": error}


def rejection(message: str) -> Failure:
    return Failure(Verdict.REJECTED, message)


def violation(what: str) -> Failure:
    return Failure(Verdict.FAILED, f"the engine broke the OpenEngine protocol: {what}")


STATUS_VERDICTS = {
    "INVALID_ARGUMENT": Verdict.REJECTED,
    "UNIMPLEMENTED": Verdict.REJECTED,
    "FAILED_PRECONDITION": Verdict.REJECTED,
    "OUT_OF_RANGE": Verdict.REJECTED,
    "NOT_FOUND": Verdict.REJECTED,
    "ALREADY_EXISTS": Verdict.REJECTED,
    "UNAVAILABLE": Verdict.UNREACHABLE,
    # We never hear of our own cancellations, so this is the engine dropping the call.
    "CANCELLED": Verdict.INCOMPLETE,
    "ABORTED": Verdict.INCOMPLETE,
    "DEADLINE_EXCEEDED": Verdict.TIMED_OUT,
    "RESOURCE_EXHAUSTED": Verdict.OVERLOADED,
    "INTERNAL": Verdict.FAILED,
    "UNKNOWN": Verdict.FAILED,
    "DATA_LOSS": Verdict.FAILED,
    "PERMISSION_DENIED": Verdict.FAILED,
    "UNAUTHENTICATED": Verdict.FAILED,
}

EVENT_VERDICTS = {
    "INVALID_ARGUMENT": Verdict.REJECTED,
    "UNSUPPORTED_FEATURE": Verdict.REJECTED,
    "ROLE_MISMATCH": Verdict.REJECTED,
    "DUPLICATE_REQUEST": Verdict.REJECTED,
    "CANCELLED": Verdict.INCOMPLETE,
    "OVERLOADED": Verdict.OVERLOADED,
    "MODEL_NOT_FOUND": Verdict.FAILED,
    "REQUEST_NOT_FOUND": Verdict.FAILED,
    "KV_SESSION_NOT_FOUND": Verdict.FAILED,
    "KV_TRANSFER_FAILED": Verdict.FAILED,
    "INTERNAL": Verdict.FAILED,
    "UNSPECIFIED": Verdict.FAILED,
}

_SEND_LESS = "send a smaller request, or ask for fewer logprobs"

# Where the code alone misleads: (code, part of the text, verdict, remedy).
TEXT_VERDICTS = (
    ("INTERNAL", "Token ID out of range", Verdict.REJECTED, "use ids from the model's vocabulary"),
    ("INTERNAL", "maximum context length is", Verdict.REJECTED, "shorten the prompt"),
    (
        "INTERNAL",
        "should not exceed max_num_tokens",
        Verdict.REJECTED,
        "shorten the prompt, or turn on the engine's enable_chunked_prefill",
    ),
    ("RESOURCE_EXHAUSTED", "message larger than max", Verdict.REJECTED, _SEND_LESS),
    ("OVERLOADED", "response consumer stalled", Verdict.STALLED, "read the stream as it arrives"),
)

_EVENT_NAMES = {n: name.removeprefix("ERROR_CODE_") for name, n in error_pb2.ErrorCode.items()}


def _failure(code: str, text: str, verdict: Verdict) -> Failure:
    shown = printable(text)
    for special_code, phrase, special_verdict, remedy in TEXT_VERDICTS:
        if code == special_code and phrase in text:
            return Failure(special_verdict, f"the engine reports: {shown}; {remedy}")
    if verdict is Verdict.REJECTED:
        return rejection(f"the engine refused the request: {shown}")
    message = f"the engine call ended with {code}: {shown}"
    return Failure(verdict, message, may_be_fatal=verdict is not Verdict.OVERLOADED)


def from_status(code: str, details: str) -> Failure:
    return _failure(code, details, STATUS_VERDICTS.get(code, Verdict.FAILED))


def from_event(error: error_pb2.EngineError) -> Failure:
    code = _EVENT_NAMES.get(error.code, "UNSPECIFIED")
    verdict = EVENT_VERDICTS[code]
    if verdict is Verdict.FAILED and error.retryable:
        verdict = Verdict.INCOMPLETE
    return _failure(code, error.message, verdict)
