"""The error table as docs/errors.md states it. Tests hold the code to the page."""

import re
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

_PAGE = Path(__file__).parents[2] / "docs" / "errors.md"
_FAULT_KINDS = {"status": "status", "error event": "error", "no terminal": "cut", "finish": "abort"}
_BY_CULPRIT = {
    "client": ("Backend.InvalidArgument", 400, False),
    "load": ("WorkerOverloaded", 529, True),
    "network": ("Backend.CannotConnect", 503, True),
}


@dataclass(frozen=True)
class Row:
    fault: dict
    dynamo_error: str
    http_status: int
    migrates: bool

    def __str__(self):
        return "-".join(str(value) for value in self.fault.values()).replace(" ", "_")


def _rows():
    for line in _PAGE.read_text().splitlines():
        cells = [cell.strip() for cell in line.strip("|").split("|")]
        if cells[0] not in _FAULT_KINDS:
            continue
        kind, codes, condition, dynamo_error, http_status, migrates = cells
        text = re.search(r"`(.+)`", condition) if condition.startswith("text") else None
        for code in re.findall(r"`(\w+)`", codes) or ["INTERNAL"]:
            fault = {
                "kind": _FAULT_KINDS[kind],
                "code": code,
                "message": text[1] if text else "the reason",
                "retryable": condition == "`retryable`",
            }
            yield Row(fault, dynamo_error.strip("`"), int(http_status), migrates == "yes")


def known_texts():
    """The cells of each row under "Known texts"."""
    lines = _PAGE.read_text().partition("| Text | Code |")[2].splitlines()[2:]
    table = takewhile(lambda line: line.startswith("|"), lines)
    return [[cell.strip().strip("`") for cell in line.strip("|").split("|")] for line in table]


def _known_rows():
    for text, code, whose, _, _ in known_texts():
        message = text.replace("*", "1")
        kind = "status" if code else "error"
        fault = {"kind": kind, "code": code or "INTERNAL", "message": message, "retryable": False}
        yield Row(fault, *_BY_CULPRIT.get(whose, ("Backend.Unknown", 500, False)))


ROWS = list(_rows())
KNOWN_ROWS = list(_known_rows())
