"""The commands beside the worker. This file has what they find, and how they show it."""

import json
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sidecar.common import SidecarError, printable

_REPORT_IT = "the sidecar relies on this; report it, with this output and the engine's version"
_WIDTH = 100


class CheckWarning(SidecarError):
    """A check raises this to warn. Any other SidecarError fails it."""


def expect(condition: object, otherwise: str, remedy: str = "") -> None:
    if not condition:
        raise SidecarError(otherwise, remedy)


@dataclass(frozen=True)
class Finding:
    # `status` calls this the kind.
    check: str
    # Workers' ids; or one of engine, prefill, decode, pair, sidecar and model.
    subjects: list[str]
    detail: str
    remedy: str | None = None
    result: str = "fail"

    @classmethod
    def of(cls, check: str, subject: str, outcome: str | SidecarError) -> "Finding":
        """A check that passes gives what it saw."""
        if isinstance(outcome, str):
            return cls(check, [subject], printable(outcome), result="pass")
        result = "warn" if isinstance(outcome, CheckWarning) else "fail"
        remedy = printable(outcome.remedy or _REPORT_IT, 1000)
        return cls(check, [subject], printable(outcome.cause, 1000), remedy, result)

    def table_lines(self) -> Iterator[str]:
        (subject,) = self.subjects
        name = self.check if subject in ("engine", "model") else f"{subject}: {self.check}"
        start = f"{self.result.upper()}  {name:<26}  "
        yield from wrapped(self.detail, _WIDTH, start)
        if self.remedy:
            yield from wrapped(f"Remedy: {self.remedy}", _WIDTH, " " * len(start))


def wrapped(text: str, width: int, indent: str = "") -> list[str]:
    blank = " " * len(indent)
    return textwrap.wrap(
        text, width, initial_indent=indent, subsequent_indent=blank, break_on_hyphens=False
    )


def has_failure(findings: Sequence[Finding]) -> bool:
    return any(finding.result == "fail" for finding in findings)


def checks_as_json(findings: Sequence[Finding], **further: object) -> str:
    keys = "check", "result", "detail", "remedy"
    checks = [{"subject": f.subjects[0], **{key: vars(f)[key] for key in keys}} for f in findings]
    return json.dumps({"ok": not has_failure(findings), "checks": checks, **further}, indent=1)


def totals(findings: Sequence[Finding]) -> str:
    results = [finding.result for finding in findings]
    return ", ".join(f"{results.count(result)} {result}" for result in ("pass", "warn", "fail"))
