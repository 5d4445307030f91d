"""A KV session as the JSON that travels from prefill to decode, in the Rust sidecar's form.

The attributes are the engine's business: they pass unread, and exactly or not at all.
"""

import math
from typing import Annotated, Any

import msgspec
from google.protobuf.struct_pb2 import Struct, Value

from sidecar.common import SidecarError, printable
from sidecar.openengine.v1 import kv_pb2

# Protobuf parsers stop at 100 nested messages, and each level of JSON takes three.
MAX_DEPTH = 24
MAX_BYTES = 8 << 20
MAX_VALUES = 100_000
_MAX_EXACT_INTEGER = 2**53

_Name = Annotated[str, msgspec.Meta(min_length=1, max_length=1024)]
_Label = Annotated[str, msgspec.Meta(max_length=1024)]


class BadHandoff(SidecarError):
    pass


class _Endpoint(msgspec.Struct, forbid_unknown_fields=True):
    host: _Name
    port: Annotated[int, msgspec.Meta(ge=1, le=65535)]
    protocol: _Label


class _Handoff(msgspec.Struct):
    session_id: _Name
    transfer_backend: _Label
    endpoints: Annotated[list[_Endpoint], msgspec.Meta(max_length=1024)]
    dp_rank: Annotated[int, msgspec.Meta(ge=0, le=2**32 - 1)]
    attributes: dict[str, Any]


class _Limits:
    """Both directions count alike, so that a decode takes all that a prefill sends."""

    def __init__(self) -> None:
        self._bytes = self._values = 0

    def count_value(self, path: str, depth: int) -> None:
        self._values += 1
        if depth > MAX_DEPTH:
            raise _bad(path, f"is nested more than {MAX_DEPTH} deep")
        if self._values > MAX_VALUES:
            raise _bad("attributes", f"has more than {MAX_VALUES} values")

    def count_text(self, text: str) -> str:
        self._bytes += len(text.encode())
        if self._bytes > MAX_BYTES:
            raise _bad("attributes", f"has more than {MAX_BYTES} bytes of text")
        return text


def _bad(path: str, problem: str) -> BadHandoff:
    return BadHandoff(f"{printable(path, 200)} {problem}")


def _checked(handoff: object) -> _Handoff:
    try:
        return msgspec.convert(handoff, _Handoff)
    except msgspec.ValidationError as error:
        raise BadHandoff(printable(error, 200)) from None


def to_json(session: kv_pb2.KvSessionRef) -> dict[str, Any]:
    attributes = Value(struct_value=session.attributes_struct)
    handoff = {
        "session_id": session.session_id,
        "transfer_backend": session.transfer_backend,
        "endpoints": [
            {"host": endpoint.host, "port": endpoint.port, "protocol": endpoint.protocol}
            for endpoint in session.endpoints
        ],
        "dp_rank": session.dp_rank,
        "attributes": _read(attributes, "attributes", 0, _Limits()),
    }
    _checked(handoff)
    return handoff


def from_json(handoff: object) -> kv_pb2.KvSessionRef:
    fields = _checked(handoff)
    _check(fields.attributes, "attributes", 0, _Limits())
    attributes = Struct()
    attributes.update(fields.attributes)
    return kv_pb2.KvSessionRef(
        session_id=fields.session_id,
        transfer_backend=fields.transfer_backend,
        endpoints=[msgspec.structs.asdict(endpoint) for endpoint in fields.endpoints],
        dp_rank=fields.dp_rank,
        attributes_struct=attributes,
    )


def _finite(number: float, path: str) -> float:
    if not math.isfinite(number):
        raise _bad(path, "is not a finite number")
    return number


def _read(value: Value, path: str, depth: int, limits: _Limits) -> Any:
    limits.count_value(path, depth)
    match value.WhichOneof("kind"):
        case "null_value":
            return None
        case "bool_value":
            return value.bool_value
        case "string_value":
            return limits.count_text(value.string_value)
        case "number_value":
            number = _finite(value.number_value, path)
            whole = number.is_integer() and abs(number) <= _MAX_EXACT_INTEGER
            return int(number) if whole and repr(number) != "-0.0" else number
        case "list_value":
            items = enumerate(value.list_value.values)
            return [_read(item, f"{path}[{at}]", depth + 1, limits) for at, item in items]
        case "struct_value":
            return {
                limits.count_text(key): _read(item, f"{path}.{key[:64]}", depth + 1, limits)
                for key, item in value.struct_value.fields.items()
            }
    raise _bad(path, "is a value with no kind")


def _check(value: object, path: str, depth: int, limits: _Limits) -> None:
    limits.count_value(path, depth)
    match value:
        case str():
            limits.count_text(value)
        case int() if abs(value) > _MAX_EXACT_INTEGER:
            raise _bad(path, "is an integer past 2^53, which must travel as a string")
        case int() | float() | None:
            _finite(value or 0, path)
        case list():
            for at, item in enumerate(value):
                _check(item, f"{path}[{at}]", depth + 1, limits)
        case dict() if all(isinstance(key, str) for key in value):
            for key, item in value.items():
                _check(item, f"{path}.{limits.count_text(key)[:64]}", depth + 1, limits)
        case _:
            raise _bad(path, "is not a JSON value")
