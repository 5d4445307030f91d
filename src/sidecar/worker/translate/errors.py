"""What each gRPC status and engine error becomes for the client."""

import re
from enum import Enum
from typing import Any

from sidecar.common import SidecarError, printable
from sidecar.openengine.v1 import error_pb2
from sidecar.worker.translate.known_errors import Culprit, KnownError, known_error


class ErrorKind(Enum):
    """Dynamo's type for an error, its HTTP status, and whether the frontend migrates it."""

    REJECTED = ("Backend.InvalidArgument", 400, False)
    # StreamIncomplete would also migrate, but the frontend then avoids the worker for 5 s.
    INCOMPLETE = ("Backend.Disconnected", 503, True)
    UNREACHABLE = ("Backend.CannotConnect", 503, True)
    # The frontend avoids the worker after these two, so that no retry comes back to it.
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

    def __init__(
        self, kind: ErrorKind, cause: str, remedy: str = "", *, may_be_fatal: bool = False
    ) -> None:
        super().__init__(printable(cause, 1000), remedy)
        # Whether the engine is known to have left a handoff's session untouched.
        self.before_transfer = False
        self.known: KnownError | None = None
        self.kind = kind
        # A dying engine fails its requests with the same code as a healthy one does.
        self.may_be_fatal = may_be_fatal

    @property
    def is_bad_constraint(self) -> bool:
        return bool(self.known and self.known.is_bad_constraint)

    @property
    def may_be_engines_fault(self) -> bool:
        """As opposed to the client's, a matter of load, or an engine that is known to be down."""
        return self.kind is ErrorKind.FAILED or self.kind in _CUTS

    def detached(self) -> "RequestError":
        """Without the frames that raised it. They hold the request, which holds its error."""
        self.__context__ = None
        self.__cause__ = None
        return self.with_traceback(None)

    def copy(self) -> "RequestError":
        """To raise, where others keep this one. Raising would tie the raiser's frames to it."""
        return RequestError(self.kind, self.cause, self.remedy, may_be_fatal=self.may_be_fatal)

    def as_chunk(self) -> dict[str, Any]:
        """The stream's last item. Raising instead would make Dynamo print a traceback outside
        its log, and no exception class gives both the overload status and a migration."""
        family, _, name = self.kind.dynamo_error.rpartition(".")
        error = {"error_type": {family: name} if family else name, "message": str(self)}
        if self.kind is ErrorKind.REJECTED:
            error["public"] = {"type": "message", "message": str(self)}
        return {"_dynamo_annotated": True, "event": "error", "error": error}


def rejection(cause: str, remedy: str = "") -> RequestError:
    return RequestError(ErrorKind.REJECTED, cause, remedy)


def violation(what: str) -> RequestError:
    return RequestError(ErrorKind.FAILED, f"the engine broke the OpenEngine protocol: {what}")


# In both tables, any other code means FAILED.
_STATUS_KINDS = {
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
}

_EVENT_KINDS = {
    "INVALID_ARGUMENT": ErrorKind.REJECTED,
    "UNSUPPORTED_FEATURE": ErrorKind.REJECTED,
    "ROLE_MISMATCH": ErrorKind.REJECTED,
    "DUPLICATE_REQUEST": ErrorKind.REJECTED,
    "CANCELLED": ErrorKind.INCOMPLETE,
    "OVERLOADED": ErrorKind.OVERLOADED,
}

_EVENT_NAMES = {n: name.removeprefix("ERROR_CODE_") for name, n in error_pb2.ErrorCode.items()}
# With these, the call was cut at a point that we do not know.
_CUTS = (ErrorKind.UNREACHABLE, ErrorKind.INCOMPLETE, ErrorKind.TIMED_OUT)
# The engine's words for a failed transfer, and the transports' for a stream that was reset.
_MAY_HAVE_TRANSFERRED = re.compile("transfer|transceiver|timed out|reset|RST_STREAM", re.IGNORECASE)
_CULPRIT_KINDS = {
    Culprit.CLIENT: ErrorKind.REJECTED,
    Culprit.OPERATOR: ErrorKind.FAILED,
    Culprit.LOAD: ErrorKind.OVERLOADED,
    Culprit.NETWORK: ErrorKind.UNREACHABLE,
}
_STALLED = "response consumer stalled"
# xgrammar starts its reasons with the time and a line of its own source.
_COMPILER_LOCATION = re.compile(
    r"\[[\d:]{8}\] \S{1,200}:\d+: (Check failed: .{1,200}? is false: )?"
)


def _request_error(code: str, text: str, kind: ErrorKind, after_tokens: bool) -> RequestError:
    known = known_error(code, text, after_tokens=after_tokens)
    if known and known.culprit is not Culprit.ENGINE:
        reason = printable(_COMPILER_LOCATION.sub("", text[:2000]).strip().removesuffix("."))
        speaker = "the call got" if known.culprit is Culprit.NETWORK else "the engine reports"
        error = RequestError(_CULPRIT_KINDS[known.culprit], f"{speaker}: {reason}", known.remedy)
        error.known = known
    elif kind is ErrorKind.REJECTED:
        error = rejection(f"the engine refused the request: {printable(text)}")
    elif kind is ErrorKind.OVERLOADED and _STALLED in text:
        remedy = "read the stream as it arrives"
        return RequestError(ErrorKind.STALLED, f"the engine reports: {_STALLED}", remedy)
    else:
        message = f"the engine call ended with {code}: {printable(text)}"
        error = RequestError(kind, message, may_be_fatal=kind is not ErrorKind.OVERLOADED)
    # A transfer ends in the first token, or in an error that names it.
    is_plain = kind not in _CUTS and not _MAY_HAVE_TRANSFERRED.search(text[:2000])
    untouched = known.before_transfer if known else kind is ErrorKind.REJECTED or is_plain
    error.before_transfer = untouched and not after_tokens
    return error


def from_status(code: str, details: str, *, after_tokens: bool = False) -> RequestError:
    # The engine always gives a reason. Envoy, for a route that it lacks, gives none.
    if code == "UNIMPLEMENTED" and not details:
        details = "HTTP status 404"
    return _request_error(code, details, _STATUS_KINDS.get(code, ErrorKind.FAILED), after_tokens)


def from_event(error: error_pb2.EngineError, *, after_tokens: bool = False) -> RequestError:
    code = _EVENT_NAMES.get(error.code, "UNSPECIFIED")
    kind = _EVENT_KINDS.get(code, ErrorKind.FAILED)
    if kind is ErrorKind.FAILED and error.retryable:
        kind = ErrorKind.INCOMPLETE
    return _request_error(code, error.message, kind, after_tokens)
