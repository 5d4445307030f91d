"""What each gRPC status and engine error becomes for the client.

TensorRT-LLM sends nearly all errors as INTERNAL, so KNOWN_ERRORS knows them by their text. That
table decides what the client is told, and whether a decode worker may release the handoff.
"""

import re
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Any

from sidecar.common import SidecarError, printable
from sidecar.openengine.v1 import error_pb2

# Every text is known by its start, in any case. The rest can be long, and can quote the client.
_MATCHED_CHARACTERS = 1000


class Culprit(Enum):
    # Another request would pass, even if another setting of the engine would help too.
    CLIENT = "client"
    # No request can pass until a setting changes.
    OPERATOR = "operator"
    ENGINE = "engine"
    # The same request would pass later.
    LOAD = "load"
    # The call has not reached the engine.
    NETWORK = "network"


@dataclass(frozen=True)
class KnownError:
    # In the text, * stands for anything.
    text: str
    culprit: Culprit
    # On a decode leg: whether the engine has left the prefill's session untouched.
    before_transfer: bool
    remedy: str = ""
    code: str = "INTERNAL"
    # The constraint does not compile. The same text after a token is a fault of the engine.
    is_bad_constraint: bool = False

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        return re.compile(".*?".join(map(re.escape, self.text.split("*"))), re.IGNORECASE)


def _refusal(text: str, remedy: str, code: str = "INTERNAL") -> KnownError:
    return KnownError(text, Culprit.CLIENT, True, remedy, code)


def _misconfiguration(text: str, remedy: str, code: str = "INTERNAL") -> KnownError:
    return KnownError(text, Culprit.OPERATOR, True, remedy, code)


def _bad_constraint(
    text: str,
    remedy: str = "correct the constraint in response_format, tools or the guided option",
) -> KnownError:
    return KnownError(
        f"Guided decoding error: {text}", Culprit.CLIENT, False, remedy, is_bad_constraint=True
    )


def _misrouted(text: str) -> KnownError:
    remedy = "check --grpc-endpoint, and any proxy before the engine"
    return KnownError(text, Culprit.NETWORK, False, remedy, "UNIMPLEMENTED")


# In the words by which agents know that they must compact their history.
_TOO_LONG = "this model's maximum context length is less, and the prompt is too long"
_NEEDS_1_4 = "this form of tool calls needs TensorRT-LLM 1.4; leave out tool_choice and strict"

# The first that fits applies. Guided decoding comes first, since its texts quote the client's.
KNOWN_ERRORS = (
    KnownError("Guided decoding error: */grammar_matcher.cc:", Culprit.ENGINE, False),
    KnownError(
        "Guided decoding error: *reached a grammar state with no valid token",
        Culprit.CLIENT,
        False,
        "use a constraint in response_format or the guided option that some answer can meet, "
        "with min_tokens if that is set",
    ),
    _bad_constraint("*Format type not recognized", _NEEDS_1_4),
    _bad_constraint('*style must be "json", "qwen_xml", "minimax_xml", or', _NEEDS_1_4),
    # xgrammar names the file of its own in which it gave up.
    _bad_constraint("*/cpp/"),
    _bad_constraint("*Invalid structural tag error"),
    _bad_constraint("*Invalid JSON error"),
    _bad_constraint("*Invalid repetition range"),
    _bad_constraint("*in lookahead assertion"),
    _bad_constraint("*Maximum recursion depth exceeded"),
    _bad_constraint("*Failed to build"),
    _bad_constraint('"type mismatch!'),
    _bad_constraint("LLGuidance matcher error"),
    KnownError("Guided decoding error", Culprit.ENGINE, False),
    _refusal("Token ID out of range", "use ids from the model's vocabulary in the prompt"),
    _refusal("maximum context length is", _TOO_LONG),
    _refusal(
        "should not exceed max_num_tokens",
        "shorten the prompt, or turn on the engine's enable_chunked_prefill",
    ),
    _refusal("The prompt of * tokens needs", _TOO_LONG),
    _refusal("KV cache blocks to complete the request", "lower max_tokens, or shorten the prompt"),
    _misconfiguration(
        "no_repeat_ngram_size*speculative decoding",
        "take it out of the model's generation_config.json",
    ),
    _refusal("min_length*speculative decoding", "leave out min_tokens"),
    _refusal("not supported with*speculative decoding", "leave out the option that it names"),
    _refusal("require*speculative decoding", "leave out the option that it names"),
    _refusal("min_p*one-model", "leave out min_p"),
    _refusal("returns only the sampled token's logprob", "leave out top_logprobs"),
    _refusal("logprobs are not supported with", "leave out logprobs"),
    _refusal("max_tokens*must be greater than 0", "raise max_tokens, or shorten the prompt"),
    _refusal(".value() > 0.f", "use a top_p and a repetition_penalty above 0"),
    _refusal("mInputTokenIds.empty()", "send a prompt"),
    _refusal("cacheSalt length", "shorten cache_salt"),
    _refusal("non-public", "name media at a public address, or send a data URL"),
    _refusal("multicast", "name media at a public address, or send a data URL"),
    _refusal("Could not resolve", "check the media's URL"),
    _refusal("Too many redirects", "check the media's URL"),
    _refusal("maximum allowed size", "send smaller media"),
    _refusal("Multimodal item requires", "send smaller media"),
    _refusal("bytes of resident encoder output", "send smaller media"),
    _refusal("remote-tail replay does not support context logits", "leave out prompt_logprobs"),
    _refusal("remote-tail replay currently supports text prompts only", "leave out the media"),
    _refusal(
        "Greedy decoding in the LLM API does not allow multiple returns",
        "set n to 1, or sample with a temperature above 0",
        "INVALID_ARGUMENT",
    ),
    _refusal("media[*is temporarily unavailable", "check the media's URL", "FAILED_PRECONDITION"),
    KnownError(
        "message larger than max",
        Culprit.CLIENT,
        False,
        "send a smaller request, or ask for fewer logprobs",
        "RESOURCE_EXHAUSTED",
    ),
    KnownError("queue*full", Culprit.LOAD, True, "add workers if this lasts", "UNAVAILABLE"),
    _misrouted("status*404"),
    _misrouted("method not found"),
    _misrouted("unknown service"),
    _misconfiguration("is not equal to max_beam_width", "set the engine's max_beam_width to 1"),
    _misconfiguration("enable_pipelined_transfer", "turn that setting off in the engine"),
    _misconfiguration(
        "remote-tail replay requires block reuse to be disabled",
        "turn off the engine's kv_cache_config.enable_block_reuse",
    ),
    _misconfiguration(
        "kv_cache_transceiver is disabled", "set the engine's cache_transceiver_config.backend"
    ),
    _misconfiguration(
        "EndId (*) is not within acceptable range", "give the engine the model's own tokenizer"
    ),
    _misconfiguration(
        "tokenizer is required to reset end_id",
        "turn off the engine's skip_tokenizer_init",
        "INVALID_ARGUMENT",
    ),
    _misconfiguration(
        "Invalid internal subagent affinity authentication",
        "give the sidecar the engine's internal_request_auth_key",
        "INVALID_ARGUMENT",
    ),
)


def known_error(code: str, text: str, *, after_tokens: bool) -> KnownError | None:
    start = text[:_MATCHED_CHARACTERS]
    for known in KNOWN_ERRORS:
        applies = known.code == code and not (after_tokens and known.is_bad_constraint)
        if applies and known.pattern.search(start):
            return known
    return None


# Dynamo's class of errors for each HTTP status.
_CLASSES = {
    400: "InvalidRequest",
    500: "Internal",
    503: "Unavailable",
    504: "DeadlineExceeded",
    529: "CapacityExhausted",
}


class ErrorKind(Enum):
    """Dynamo's type for an error, the reason that 1.7 reads in its place, and its HTTP status."""

    REJECTED = ("Backend.InvalidArgument", "backend.invalid_argument", 400)
    # StreamIncomplete would also migrate, but the frontend then avoids the worker for 5 s.
    INCOMPLETE = ("Backend.Disconnected", "backend.disconnected", 503)
    UNREACHABLE = ("Backend.CannotConnect", "backend.cannot_connect", 503)
    # The frontend avoids the worker after these two, so that no retry comes back to it.
    ENGINE_DOWN = ("CannotConnect", "transport.cannot_connect", 503)
    SHUTTING_DOWN = ("Backend.EngineShutdown", "backend.engine_shutdown", 503)
    TIMED_OUT = ("Backend.ConnectionTimeout", "backend.connection_timeout", 504)
    OVERLOADED = ("WorkerOverloaded", "capacity.worker_overloaded", 529)
    STALLED = ("ResourceExhausted", "capacity.pool_exhausted", 529)
    FAILED = ("Backend.Unknown", "backend.unknown", 500)

    def __init__(self, dynamo_error: str, reason: str, http_status: int) -> None:
        self.dynamo_error = dynamo_error
        self.reason = reason
        self.http_status = http_status
        self.migrates = http_status in (503, 504) or dynamo_error == "WorkerOverloaded"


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
        self.is_bug = False
        self.is_nan = False
        self.lasts_until_restart = False
        # A dying engine fails its requests with the same code as a healthy one does.
        self.may_be_fatal = may_be_fatal

    @property
    def is_bad_constraint(self) -> bool:
        return bool(self.known and self.known.is_bad_constraint)

    @property
    def may_be_engines_fault(self) -> bool:
        """As opposed to the client's, ours, a matter of load, or an engine known to be down."""
        return not self.is_bug and (self.kind is ErrorKind.FAILED or self.kind in _CUTS)

    @property
    def is_operators(self) -> bool:
        return bool(self.known and self.known.culprit is Culprit.OPERATOR)

    @property
    def is_transfer(self) -> bool:
        return "transfer" in self.cause.lower()

    def detached(self) -> "RequestError":
        """Without the frames that raised it. They hold the request, which holds its error."""
        self.__context__ = None
        self.__cause__ = None
        return self.with_traceback(None)

    def copy(self) -> "RequestError":
        """To raise, where others keep this one. Raising would tie the raiser's frames to it."""
        error = RequestError(self.kind, self.cause, self.remedy, may_be_fatal=self.may_be_fatal)
        error.is_nan = self.is_nan
        return error

    def as_chunk(self) -> dict[str, Any]:
        """The stream's last item. Raising instead would make Dynamo print a traceback outside
        its log, and no exception class gives both the overload status and a migration."""
        family, _, name = self.kind.dynamo_error.rpartition(".")
        error = {
            "error_type": {family: name} if family else name,
            "class": _CLASSES[self.kind.http_status],
            "reason": self.kind.reason,
            "message": str(self),
        }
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
POISONED_POOL = "buffer pool poisoned"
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
        error.lasts_until_restart = not known and POISONED_POOL in text[:2000]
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
