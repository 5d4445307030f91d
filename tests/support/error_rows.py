"""The error table as docs/reference/errors.md states it. Tests hold the code to the page."""

import re
from dataclasses import dataclass
from pathlib import Path

from sidecar.worker.translate.errors import KNOWN_ERRORS

_PAGE = Path(__file__).parents[2] / "docs/reference/errors.md"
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


def _known_rows():
    for known in KNOWN_ERRORS:
        message = known.text.replace("*", "1")
        kind = "error" if known.code == "INTERNAL" else "status"
        fault = {"kind": kind, "code": known.code, "message": message, "retryable": False}
        yield Row(fault, *_BY_CULPRIT.get(known.culprit.value, ("Backend.Unknown", 500, False)))


ROWS = list(_rows())
KNOWN_ROWS = list(_known_rows())
