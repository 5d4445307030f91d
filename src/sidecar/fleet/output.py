"""A survey and its findings, as a table or as JSON."""

import json
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import asdict

from sidecar.common import printable, worker_name
from sidecar.fleet.findings import Finding, by_model, title_of
from sidecar.fleet.survey import Member, Survey
from sidecar.membership.report import Report

_WIDTH = 100
# What each backend cannot show.
_LIMITS = {
    "kubernetes": "Kubernetes discovery hides every pod that is not ready; see kubectl get pods.",
    "mem": "The mem backend shows no other process.",
}
_OTHER_KINDS = (
    "Of workers that are not this sidecar, only model cards are known, and only in the namespaces "
    "of our sidecars, of --namespace and of --frontend-url."
)


def _share(value: float | None) -> str | None:
    return None if value is None else f"{value:.0%}"


def _kv_events(report: Report) -> str | None:
    if not report.kv_event_ranks:
        return None if report.kv_event_ranks is None else "off"
    if report.kv_event_ranks_down:
        return f"{report.kv_event_ranks_down} of {report.kv_event_ranks} down"
    return f"{report.kv_event_losses} lost" if report.kv_event_losses else "ok"


def _cells(member: Member) -> dict[str, str]:
    report = member.report
    rate = report.tokens_per_second
    cells = {
        "WORKER": worker_name(member.worker_id),
        "HOST": report.host,
        "ROLE": report.role,
        "STATE": report.state,
        "SIDECAR": report.sidecar_version,
        "ENGINE": report.engine_version,
        "CONTEXT": report.context_length,
        "OPEN": report.open_requests,
        "TOKENS/S": None if rate is None else round(rate),
        "KV USE": _share(report.kv_usage),
        "HIT RATE": _share(report.cache_hit_rate),
        "KV EVENTS": _kv_events(report),
    }
    return {title: "-" if cell is None else printable(cell, 63) for title, cell in cells.items()}


def _in_order(survey: Survey) -> list[Member]:
    def place(member: Member) -> tuple[str, str, str, int]:
        report = member.report
        return report.model or "", member.namespace, report.role or "", member.worker_id

    return sorted(survey.members, key=place)


def _wrapped(text: str, indent: str = "") -> list[str]:
    return textwrap.wrap(
        text,
        _WIDTH,
        initial_indent=indent,
        subsequent_indent=" " * len(indent),
        break_on_hyphens=False,
        break_long_words=False,
    )


def _table(members: list[Member]) -> Iterator[str]:
    rows = list(map(_cells, members))
    widths = {title: max(len(title), *(len(row[title]) for row in rows)) for title in rows[0]}
    yield title_of(members[0]) if members[0].report.model else "Model unknown"
    yield "  " + "  ".join(title.ljust(width) for title, width in widths.items()).rstrip()
    for member, row in zip(members, rows, strict=True):
        yield "  " + "  ".join(row[title].ljust(width) for title, width in widths.items()).rstrip()
        if not member.takes_requests:
            yield from _wrapped(printable(member.report.reason, 160), "    reason: ")
        if leader := member.report.leader_id_hex:
            yield f"    relays for: {printable(leader, 16)}"
        for warning in member.report.warnings:
            yield from _wrapped(printable(warning), "    warning: ")


def as_text(survey: Survey, findings: Sequence[Finding], backend: str) -> str:
    lines = [f"Looked in {survey.looked_in}."]
    for members in by_model(_in_order(survey)):
        lines += ["", *_table(members)]
    lines += ["", "Findings:" if findings else "No findings."]
    for finding in findings:
        workers = f"worker {', '.join(finding.workers)}: " if finding.workers else ""
        lines += _wrapped(workers + finding.problem, "- ")
        lines += _wrapped(finding.remedy, "  Remedy: ")
    notes = [_LIMITS.get(backend)]
    if not survey.members or any(not member.report.sidecar_version for member in survey.members):
        notes.append(_OTHER_KINDS)
    for note in () if survey.discovery_problem else filter(None, notes):
        lines += ["", *_wrapped(note)]
    return "\n".join(lines)


def as_json(survey: Survey, findings: Sequence[Finding]) -> str:
    workers = [
        {
            "worker_id_hex": worker_name(member.worker_id),
            "worker_id_decimal": str(member.worker_id),
            **asdict(member.report),
        }
        for member in _in_order(survey)
    ]
    result = {
        "ok": not findings,
        "looked_in": survey.looked_in,
        "workers": workers,
        "findings": list(map(asdict, findings)),
    }
    return json.dumps(result)
