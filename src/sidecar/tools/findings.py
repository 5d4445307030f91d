"""What a check can find, and how that is shown."""

import json
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass

from sidecar.common import SidecarError, printable

REPORT_IT = "the sidecar relies on this; report it, with this output and the engine's version"
_WIDTH = 100


class Finding(SidecarError):
    result = "fail"

    def __init__(self, detail: object, remedy: str = REPORT_IT) -> None:
        self.detail = printable(detail, 600)
        self.remedy = remedy


class CheckWarning(Finding):
    result = "warn"


def expect(condition: object, otherwise: str, remedy: str = REPORT_IT) -> None:
    if not condition:
        raise Finding(otherwise, remedy)


@dataclass(frozen=True)
class Row:
    # engine; or prefill, decode and pair; or sidecar; or, for check-model, model.
    subject: str
    check: str
    result: str
    detail: str
    remedy: str | None = None


def has_failure(rows: Sequence[Row]) -> bool:
    return any(row.result == "fail" for row in rows)


def as_json(rows: Sequence[Row]) -> str:
    return json.dumps({"ok": not has_failure(rows), "checks": list(map(asdict, rows))}, indent=1)


def table_lines(row: Row) -> Iterator[str]:
    name = row.check if row.subject in ("engine", "model") else f"{row.subject}: {row.check}"
    start = f"{row.result.upper()}  {name:<26}  "
    blank = " " * len(start)
    for indent, text in ((start, row.detail), (blank, row.remedy and f"Remedy: {row.remedy}")):
        yield from textwrap.wrap(
            text or "",
            _WIDTH,
            initial_indent=indent,
            subsequent_indent=blank,
            break_on_hyphens=False,
        )


def totals(rows: Sequence[Row]) -> str:
    results = [row.result for row in rows]
    return ", ".join(f"{results.count(result)} {result}" for result in ("pass", "warn", "fail"))
