"""The error table: what each gRPC status and engine error becomes. docs/errors.md shows it."""

from enum import Enum
from typing import Any

from sidecar.errors import SidecarError
from sidecar.openengine.v1 import error_pb2
from sidecar.text import printable


class ErrorKind(Enum):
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
        self.dynamo_error = dynamo_error
        self.http_status = http_status
        self.migrates = migrates


class RequestError(SidecarError):
    """Ends one request. The text is safe to log, and for REJECTED to show to the client."""

    def __init__(self, kind: ErrorKind, message: str, *, may_be_fatal: bool = False) -> None:
        super().__init__(printable(message, 1000))
        self.kind = kind
        # A dying engine fails its requests with the same code as a healthy one does.
        self.may_be_fatal = may_be_fatal

    def as_chunk(self) -> dict[str, Any]:
        """The stream's last item. Raising instead would make Dynamo print a traceback outside
        its log, and no exception class gives both the overload status and a migration."""
        family, _, name = self.kind.dynamo_error.rpartition(".")
        error = {"error_type": {family: name} if family else name, "message": str(self)}
        if self.kind is ErrorKind.REJECTED:
            error["public"] = {"type": "message", "message": str(self)}
        return {"_dynamo_annotated": True, "event": "error", "error": error}


def rejection(message: str) -> RequestError:
    return RequestError(ErrorKind.REJECTED, message)


def violation(what: str) -> RequestError:
    return RequestError(ErrorKind.FAILED, f"the engine broke the OpenEngine protocol: {what}")


STATUS_VERDICTS = {
    "INVALID_ARGUMENT": ErrorKind.REJECTED,
    "UNIMPLEMENTED": ErrorKind.REJECTED,
    "FAILED_PRECONDITION": ErrorKind.REJECTED,
    "OUT_OF_RANGE": ErrorKind.REJECTED,
    "NOT_FOUND": ErrorKind.REJECTED,
    "ALREADY_EXISTS": ErrorKind.REJECTED,
    "UNAVAILABLE": ErrorKind.UNREACHABLE,
    # We never hear of our own cancellations, so this is the engine dropping the call.
    "CANCELLED": ErrorKind.INCOMPLETE,
    "ABORTED": ErrorKind.INCOMPLETE,
    "DEADLINE_EXCEEDED": ErrorKind.TIMED_OUT,
    "RESOURCE_EXHAUSTED": ErrorKind.OVERLOADED,
    "INTERNAL": ErrorKind.FAILED,
    "UNKNOWN": ErrorKind.FAILED,
    "DATA_LOSS": ErrorKind.FAILED,
    "PERMISSION_DENIED": ErrorKind.FAILED,
    "UNAUTHENTICATED": ErrorKind.FAILED,
}

EVENT_VERDICTS = {
    "INVALID_ARGUMENT": ErrorKind.REJECTED,
    "UNSUPPORTED_FEATURE": ErrorKind.REJECTED,
    "ROLE_MISMATCH": ErrorKind.REJECTED,
    "DUPLICATE_REQUEST": ErrorKind.REJECTED,
    "CANCELLED": ErrorKind.INCOMPLETE,
    "OVERLOADED": ErrorKind.OVERLOADED,
    "MODEL_NOT_FOUND": ErrorKind.FAILED,
    "REQUEST_NOT_FOUND": ErrorKind.FAILED,
    "KV_SESSION_NOT_FOUND": ErrorKind.FAILED,
    "KV_TRANSFER_FAILED": ErrorKind.FAILED,
    "INTERNAL": ErrorKind.FAILED,
    "UNSPECIFIED": ErrorKind.FAILED,
}

_SEND_LESS = "send a smaller request, or ask for fewer logprobs"

# Where the code alone misleads: (code, part of the text, kind, remedy).
TEXT_VERDICTS = (
    (
        "INTERNAL",
        "Token ID out of range",
        ErrorKind.REJECTED,
        "use ids from the model's vocabulary",
    ),
    ("INTERNAL", "maximum context length is", ErrorKind.REJECTED, "shorten the prompt"),
    (
        "INTERNAL",
        "should not exceed max_num_tokens",
        ErrorKind.REJECTED,
        "shorten the prompt, or turn on the engine's enable_chunked_prefill",
    ),
    ("RESOURCE_EXHAUSTED", "message larger than max", ErrorKind.REJECTED, _SEND_LESS),
    ("OVERLOADED", "response consumer stalled", ErrorKind.STALLED, "read the stream as it arrives"),
)

_EVENT_NAMES = {n: name.removeprefix("ERROR_CODE_") for name, n in error_pb2.ErrorCode.items()}


def _failure(code: str, text: str, kind: ErrorKind) -> RequestError:
    shown = printable(text)
    for special_code, phrase, special_kind, remedy in TEXT_VERDICTS:
        if code == special_code and phrase in text:
            return RequestError(special_kind, f"the engine reports: {shown}; {remedy}")
    if kind is ErrorKind.REJECTED:
        return rejection(f"the engine refused the request: {shown}")
    message = f"the engine call ended with {code}: {shown}"
    return RequestError(kind, message, may_be_fatal=kind is not ErrorKind.OVERLOADED)


def from_status(code: str, details: str) -> RequestError:
    return _failure(code, details, STATUS_VERDICTS.get(code, ErrorKind.FAILED))


def from_event(error: error_pb2.EngineError) -> RequestError:
    code = _EVENT_NAMES.get(error.code, "UNSPECIFIED")
    kind = EVENT_VERDICTS[code]
    if kind is ErrorKind.FAILED and error.retryable:
        kind = ErrorKind.INCOMPLETE
    return _failure(code, error.message, kind)
