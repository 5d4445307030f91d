"""Readers for single values. Each raises ValueError with the remedy."""

import argparse
import ipaddress
import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec

from sidecar.common import Role, printable
from sidecar.common.network import Address
from sidecar.dynamo_io import offers

T = TypeVar("T")

# For a setting that the sidecar finds by itself.
AUTO = "auto"
_YES = ("true", "1", "yes", "on")
_NO = ("false", "0", "no", "off")
_ENDPOINT_FORMS = "use HOST:PORT, [IPV6]:PORT, http://HOST:PORT or unix:PATH"
_HOST_AND_PORT = re.compile(r"(?:\[(?P<ipv6>[^\]]+)\]|(?P<name>[\w.-]+))(?::(?P<port>\d{1,9}))?/?")
_MAX_SECONDS = 10**9
_MAX_KEY_BYTES = 4096
_AGGREGATED = ("aggregated", "pd", "prefill_and_decode")
MAX_HOSTS = 65536
_OUTER_COMMA = re.compile(r",(?![^\[]*\])")
_RANGE = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9}))?")
_HOSTS_FORM = "use a comma list of hosts, with ranges as in gpu[01-04,07]"


@dataclass(frozen=True)
class Secret:
    text: str = field(repr=False)

    def __str__(self) -> str:
        return "(hidden)"


class _StructuralTags(msgspec.Struct, forbid_unknown_fields=True):
    """Dynamo's options."""

    scope: Literal["always", "auto"] = "auto"
    schema: Literal["auto", "strict"] = "auto"
    allow_tool_calls_with_structured_output: bool = False
    exclude_special_tokens: bool | None = None
    # The frontend loads no card that says "backend".
    reasoning_boundary: Literal["auto", "structural_tag"] = "auto"
    tool_arguments_any_order: bool = False


def checked(read: Callable[[str], T]) -> Callable[[str], T]:
    """A reader for argparse, which would otherwise hide the remedy."""

    def read_for_argparse(text: str) -> T:
        try:
            return read(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return read_for_argparse


def boolean(text: str) -> bool:
    if text.lower() not in _YES + _NO:
        raise ValueError("use true or false")
    return text.lower() in _YES


def dynamos_switch(text: str) -> bool:
    """Dynamo takes any other text for false, and we must agree with it."""
    return text.lower() in _YES


def integer(lowest: int, highest: int) -> Callable[[str], int]:
    def read(text: str) -> int:
        if not re.fullmatch(r"[+-]?[0-9]{1,20}", text) or not lowest <= int(text) <= highest:
            raise ValueError(f"use a whole number from {lowest} to {highest}")
        return int(text)

    return read


def seconds(text: str) -> float:
    if not re.fullmatch(r"[0-9]*\.?[0-9]+", text) or float(text) > _MAX_SECONDS:
        raise ValueError(f"use a number of seconds up to {_MAX_SECONDS}, such as 30 or 0.5")
    return float(text)


def positive_seconds(text: str) -> float:
    if not (value := seconds(text)):
        raise ValueError("use a number of seconds above 0")
    return value


def milliseconds(text: str) -> float:
    """Gives seconds."""
    return integer(1, _MAX_SECONDS)(text.removesuffix(".0")) / 1000


def fraction(text: str) -> float:
    if not 0 <= (value := float(text)) <= 1:
        raise ValueError("use a number from 0 to 1")
    return value


def ratio(text: str) -> float:
    if not re.fullmatch(r"[0-9]{0,9}\.?[0-9]+", text):
        raise ValueError("use a number of 0 or more, such as 1.5")
    return float(text)


def or_none(read: Callable[[str], Any]) -> Callable[[str], Any]:
    return lambda text: None if text.lower() == "none" else read(text)


def one_of(*choices: str) -> Callable[[str], str]:
    def read(text: str) -> str:
        if text not in choices:
            raise ValueError(f"use one of {', '.join(choices)}")
        return text

    return read


def refused(reason: str) -> Callable[[str], bool]:
    """For a switch of the Rust sidecar that cannot apply here. Leaving it off is fine."""

    def read(text: str) -> bool:
        if boolean(text):
            raise ValueError(reason)
        return False

    return read


def name(text: str) -> str:
    if not text or not text.isprintable():
        raise ValueError("use a name that is not empty and has no control characters")
    return text


def names(text: str) -> tuple[str, ...]:
    """Sorted, since their order is part of a model card's checksum."""
    return tuple(sorted({name(part) for part in text.replace(",", " ").split() or [""]}))


def revision(text: str) -> str:
    if not re.fullmatch(r"\w[\w./+-]*", text) or ".." in text:
        raise ValueError("use the name of a branch or tag, or a commit hash")
    return text


def path_segment(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_-]+", text):
        raise ValueError("use only letters, digits, - and _")
    return text


def endpoint(text: str) -> str:
    """A name, or NAMESPACE.COMPONENT.NAME."""
    parts = text.removeprefix("dyn://").split(".")
    if len(parts) != 3 and parts != [text]:
        raise ValueError("use a name, or dyn://NAMESPACE.COMPONENT.NAME")
    return ".".join(map(path_segment, parts))


def existing_file(text: str) -> str:
    try:
        with open(path := Path(text).expanduser(), "rb"):
            return str(path)
    except OSError as error:
        raise ValueError(f"cannot read the file ({error.strerror}); check the path") from error


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(Path(existing_file(text[1:])).read_bytes() if text[:1] == "@" else text)
    except (json.JSONDecodeError, UnicodeError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise ValueError("use a JSON object, or @FILE for a file that holds one")
    return value


def secret_file(text: str) -> Secret:
    with open(existing_file(text), "rb") as file:
        raw = file.read(_MAX_KEY_BYTES + 1)
    key = raw.decode("utf-8-sig", errors="replace").strip()
    if len(raw) > _MAX_KEY_BYTES or not key or not key.isprintable() or "\ufffd" in key:
        raise ValueError(
            f"save the key alone, as one line of UTF-8 of up to {_MAX_KEY_BYTES} bytes"
        )
    return Secret(key)


def structural_tags(text: str) -> dict[str, Any] | None:
    """None for off."""
    if text.lower() in _NO:
        return None
    try:
        options = msgspec.json.decode("{}" if text.lower() in _YES else text, type=_StructuralTags)
    except (msgspec.DecodeError, UnicodeError) as error:
        keys = ", ".join(_StructuralTags.__struct_fields__)
        cause = printable(error, 120)
        raise ValueError(f"{cause}; use true, false, or a JSON object with any of {keys}") from None
    return msgspec.structs.asdict(options)


def holds_all_tools(tags: Mapping[str, Any] | None) -> bool:
    """Whether these options give a tag to requests that ask for none."""
    return tags is not None and tags.get("scope") == "always"


def model_path(text: str) -> str:
    try:
        is_folder = Path(name(text)).is_dir()
    except OSError:
        is_folder = False
    if not is_folder and not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", text):
        raise ValueError("no such folder; use a model's folder or its Hugging Face id")
    return text


def role(text: str) -> Role:
    if text == "encode":
        raise ValueError("OpenEngine cannot return an encoder's output; use agg, prefill or decode")
    return Role(one_of("agg", "prefill", "decode")("agg" if text in _AGGREGATED else text))


def endpoint_types(text: str) -> tuple[str, ...]:
    kinds = {kind.strip().lower() for kind in text.split(",")} - {""}
    if kinds == {"none"}:
        return ()
    if not kinds or not kinds <= {"chat", "completions"}:
        raise ValueError("OpenEngine only generates tokens; use chat, completions, both or none")
    return tuple(sorted(kinds))


def tool_parser(text: str) -> str:
    return one_of(*offers.parser_names(for_tools=True))(text)


def reasoning_parser(text: str) -> str:
    return one_of(*offers.parser_names(for_tools=False))(text)


def router_mode(text: str) -> str:
    if text in offers.ROUTER_MODES and text not in offers.router_modes():
        raise ValueError(
            f"ai-dynamo-runtime {offers.runtime_version()} does not have that mode; "
            f"use least-loaded, or another of {', '.join(offers.router_modes())}"
        )
    return one_of(*offers.router_modes())(text)


def http_url(text: str) -> str:
    parts = re.fullmatch(r"http://([^/?#]+)(/[!-~]*)?", text)
    if not parts or not _HOST_AND_PORT.fullmatch(parts[1]):
        raise ValueError("use http://HOST:PORT/PATH, with no user or password")
    grpc_endpoint(f"http://{parts[1]}")
    return text


def grpc_endpoint(text: str) -> Address:
    if text.startswith("unix:"):
        path = text.removeprefix("unix:").removeprefix("//")
        if not 0 < len(path.encode(errors="replace")) <= 107:
            raise ValueError("a socket's path has 1 to 107 bytes")
        return Address(socket_path=name(path))
    scheme, _, rest = text.rpartition("://")
    if scheme.lower() in ("https", "grpcs"):
        raise ValueError(f"the engine's server has no TLS; {_ENDPOINT_FORMS}")
    parts = _HOST_AND_PORT.fullmatch(rest)
    if scheme.lower() not in ("", "http", "grpc") or not parts or not (parts["port"] or scheme):
        raise ValueError(_ENDPOINT_FORMS)
    if parts["ipv6"]:
        try:
            ipaddress.IPv6Address(parts["ipv6"])
        except ValueError:
            raise ValueError(f"brackets must hold an IPv6 address; {_ENDPOINT_FORMS}") from None
    if not 0 < (port := int(parts["port"] or 80)) <= 65535:
        raise ValueError("use a port from 1 to 65535")
    return Address(parts["ipv6"] or parts["name"], port)


def host_list(text: str) -> tuple[str, ...]:
    """Plain hosts, or Slurm's compressed form such as `gpu[08-11,15],login`."""
    items = filter(None, (item.strip() for item in _OUTER_COMMA.split(text)))
    hosts = tuple(itertools.islice(itertools.chain(*map(_expand, items)), MAX_HOSTS + 1))
    if not 0 < len(hosts) <= MAX_HOSTS:
        raise ValueError(f"name 1 to {MAX_HOSTS} hosts")
    return hosts


def _expand(item: str) -> Iterator[str]:
    if ":" in item:
        try:
            yield str(ipaddress.IPv6Address(item.strip("[]")))
        except ValueError:
            raise ValueError(f"{_HOSTS_FORM}, and no ports") from None
        return
    # Literal text and bracket contents alternate.
    parts = re.split(r"\[([^\]]*)\]", item)
    if len(parts) > 9 or not re.fullmatch(r"[\w.-]*", "".join(parts[::2]), re.ASCII):
        raise ValueError(_HOSTS_FORM)
    choices = [_numbers(part) if place % 2 else [part] for place, part in enumerate(parts)]
    yield from map("".join, itertools.product(*choices))


def _numbers(ranges: str) -> list[str]:
    numbers: list[str] = []
    for piece in ranges.split(","):
        if not (bounds := _RANGE.fullmatch(piece)):
            raise ValueError(_HOSTS_FORM)
        first = int(bounds[1])
        last = int(bounds[2] or bounds[1])
        if not 0 <= last - first < MAX_HOSTS - len(numbers):
            raise ValueError(f"a range must rise, and name at most {MAX_HOSTS} hosts")
        numbers += (str(number).zfill(len(bounds[1])) for number in range(first, last + 1))
    return numbers
