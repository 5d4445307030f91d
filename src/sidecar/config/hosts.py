"""Lists of hosts: plain ones, and Slurm's compressed form such as `gpu[08-11,15],login`."""

import ipaddress
import itertools
import re
from collections.abc import Iterator

MAX_HOSTS = 65536
_OUTER_COMMA = re.compile(r",(?![^\[]*\])")
_RANGE = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9}))?")
_FORM = "use a comma list of hosts, with ranges as in gpu[01-04,07]"


def host_list(text: str) -> tuple[str, ...]:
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
            raise ValueError(f"{_FORM}, and no ports") from None
        return
    # Literal text and bracket contents alternate.
    parts = re.split(r"\[([^\]]*)\]", item)
    if len(parts) > 9 or not re.fullmatch(r"[\w.-]*", "".join(parts[::2]), re.ASCII):
        raise ValueError(_FORM)
    choices = [_numbers(part) if place % 2 else [part] for place, part in enumerate(parts)]
    yield from map("".join, itertools.product(*choices))


def _numbers(ranges: str) -> list[str]:
    numbers: list[str] = []
    for piece in ranges.split(","):
        if not (bounds := _RANGE.fullmatch(piece)):
            raise ValueError(_FORM)
        first = int(bounds[1])
        last = int(bounds[2] or bounds[1])
        if not 0 <= last - first < MAX_HOSTS - len(numbers):
            raise ValueError(f"a range must rise, and name at most {MAX_HOSTS} hosts")
        numbers += (str(number).zfill(len(bounds[1])) for number in range(first, last + 1))
    return numbers
