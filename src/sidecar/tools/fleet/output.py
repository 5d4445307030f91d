"""A survey and its findings, as a table or as JSON."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

from sidecar.common import printable, worker_name
from sidecar.tools import Finding, wrapped
from sidecar.tools.fleet import comparison
from sidecar.tools.fleet.survey import Member, Survey, by_model, grouped, title_of
from sidecar.worker.membership.report import AnswerCheck, Report

_WIDTH = 80
# Each table also starts with the worker's id. Columns that do not fit go into a further one.
_TABLES = (
    ("ROLE", "STATE", "OPEN", "REQ/S", "ERRORS", "TTFT", "ITL"),
    ("TOKENS/S", "CONTEXT", "KV USE", "HIT RATE", "KV EVENTS"),
    ("SETTINGS", "DISTANCE", "SIDECAR", "ENGINE", "HOST"),
)
_REQUEST_TIMES = {
    "queue_secs": "queue, about",
    "prefill_secs": "prefill",
    "transfer_secs": "KV transfer",
    "longest_wait_secs": "longest wait for a token",
    "age_secs": "in all",
}
_LONGEST_CELL = 57
_OLD_CHECK_MINUTES = 5
# What each backend cannot show.
_LIMITS = {
    "kubernetes": "Kubernetes discovery hides a pod that is not ready, unless this runs in it, or "
    "a peer knows it as ejected or cordoned; see kubectl get pods.",
    "mem": "The mem backend shows no other process.",
}
_OTHER_KINDS = (
    "Of workers that are not this sidecar, only model cards are known, and only in the namespaces "
    "of our sidecars, of --namespace and of --frontend-url."
)
_wrapped = partial(wrapped, width=_WIDTH)


def _share(value: float | None) -> str | None:
    return None if value is None else f"{value:.0%}"


def _duration(secs: float | None) -> str | None:
    if secs is None:
        return None
    return f"{secs * 1000:.0f}ms" if secs < 1 else f"{secs:.1f}s"


def _rate(rate: float | None) -> str | None:
    return None if rate is None else f"{rate:.{int(rate < 100)}f}"


def _kv_events(report: Report) -> str | None:
    if not report.kv_event_ranks:
        return None if report.kv_event_ranks is None else "off"
    if report.kv_event_ranks_down:
        return f"{report.kv_event_ranks_down} of {report.kv_event_ranks} down"
    return f"{report.kv_event_losses} lost" if report.kv_event_losses else "ok"


def _cells(member: Member, settings: str | None, distance: float | None) -> dict[str, str]:
    report = member.report
    rate = report.tokens_per_second
    cells = {
        "WORKER": worker_name(member.worker_id),
        "HOST": report.host,
        "ROLE": report.role,
        "STATE": report.state,
        "SIDECAR": report.sidecar_version,
        "ENGINE": report.engine_version,
        "SETTINGS": settings,
        "DISTANCE": None if distance is None else f"{distance:.2f}",
        "CONTEXT": report.context_length,
        "OPEN": report.open_requests,
        "REQ/S": _rate(report.requests_per_second),
        "ERRORS": _share(report.error_share),
        "TTFT": _duration(report.first_token_secs),
        "ITL": _duration(report.inter_token_secs),
        "TOKENS/S": None if rate is None else round(rate),
        "KV USE": _share(report.kv_usage),
        "HIT RATE": _share(report.cache_hit_rate),
        "KV EVENTS": _kv_events(report),
    }
    return {
        title: "-" if cell is None else printable(cell, _LONGEST_CELL)
        for title, cell in cells.items()
    }


def _in_order(survey: Survey) -> list[Member]:
    def place(member: Member) -> tuple[str, str, str, int]:
        report = member.report
        return report.model or "", member.namespace, report.role or "", member.worker_id

    return sorted(survey.members, key=place)


def _fitted(titles: Sequence[str], widths: dict[str, int]) -> Iterator[list[str]]:
    table = ["WORKER"]
    for title in titles:
        if sum(widths[column] + 2 for column in (*table, title)) > _WIDTH:
            yield table
            table = ["WORKER"]
        table.append(title)
    yield table


def _notes(member: Member) -> Iterator[str]:
    report = member.report
    if not member.takes_requests:
        yield from _wrapped(printable(report.reason, 160), indent="    reason: ")
    if report.leader_id_hex:
        yield f"    relays for: {printable(report.leader_id_hex, 16)}"
    for warning in report.warnings:
        yield from _wrapped(printable(warning), indent="    warning: ")
    if check := report.answer_check:
        for note in check.without:
            yield from _wrapped(printable(note, 300), indent="    note: ")
        if (minutes := (check.age_secs or 0) // 60) >= _OLD_CHECK_MINUTES:
            yield f"    note: its answers were last checked {minutes:.0f} minutes ago"


def _tables(
    members: list[Member], groups: dict[int, str], distances: dict[int, float]
) -> Iterator[str]:
    def line(cells: dict[str, str], titles: list[str]) -> str:
        return "".join(f"  {cells[title]:{widths[title]}}" for title in titles).rstrip()

    rows = [_cells(m, groups.get(m.worker_id), distances.get(m.worker_id)) for m in members]
    head = {title: title for title in rows[0]}
    widths = {title: max(len(row[title]) for row in (head, *rows)) for title in head}
    yield from _wrapped(title_of(members[0]) if members[0].report.model else "Model unknown")
    for number, titles in enumerate(part for table in _TABLES for part in _fitted(table, widths)):
        yield from [""] * bool(number)
        yield line(head, titles)
        for member, row in zip(members, rows, strict=True):
            yield line(row, titles)
            yield from () if number else _notes(member)


def as_text(survey: Survey, findings: Sequence[Finding], backend: str) -> str:
    lines = _wrapped(f"Looked in {survey.looked_in}.")
    distances = comparison.distances(survey.members)
    for of_model in grouped(_in_order(survey), lambda member: member.report.model):
        groups, differences = comparison.settings_groups(of_model)
        for members in by_model(of_model):
            lines += ["", *_tables(members, groups, distances)]
        lines += ["", "Where the engines' settings differ:"] if differences else []
        for name, settings in differences.items():
            text = ", ".join(f"{key} {value}" for key, value in settings.items())
            lines += _wrapped(printable(text, 2000), indent=f"  {name}: ")
    lines += ["", "Findings:" if findings else "No findings."]
    for finding in findings:
        workers = f"worker {', '.join(finding.subjects)}: " if finding.subjects else ""
        lines += _wrapped(workers + finding.detail, indent="- ")
        lines += _wrapped(finding.remedy or "", indent="  Remedy: ")
    notes = [_LIMITS.get(backend)]
    if not survey.members or any(not member.report.sidecar_version for member in survey.members):
        notes.append(_OTHER_KINDS)
    for note in () if survey.discovery_problem else filter(None, notes):
        lines += ["", *_wrapped(note)]
    return "\n".join(lines)


def _without_answers(check: AnswerCheck | None) -> dict[str, object] | None:
    keys = "problem", "drift", "without", "age_secs"
    return {key: getattr(check, key) for key in keys} if check else None


def as_json(survey: Survey, findings: Sequence[Finding]) -> str:
    distances = comparison.distances(survey.members)
    workers = [
        {
            "worker_id_hex": worker_name(member.worker_id),
            "worker_id_decimal": str(member.worker_id),
            **asdict(member.report),
            "answer_check": _without_answers(member.report.answer_check),
            "answer_distance": distances.get(member.worker_id),
        }
        for member in _in_order(survey)
    ]
    result = {
        "ok": not findings,
        "looked_in": survey.looked_in,
        "workers": workers,
        "findings": [
            {"kind": f.check, "workers": f.subjects, "problem": f.detail, "remedy": f.remedy}
            for f in findings
        ],
    }
    return json.dumps(result)


def request_lines(shown: dict[str, Any]) -> Iterator[str]:
    """Of one request on one worker."""
    yield printable(f"worker {shown['worker_id_hex']} ({shown['role']}, on {shown['host']})")
    yield printable(
        f"  {shown['state']}, with {shown['prompt_tokens']} prompt tokens "
        f"({shown['cached_tokens']} cached) and {shown['output_tokens']} output tokens"
    )
    for key, title in _REQUEST_TIMES.items():
        if key in shown:
            yield f"  {title:28}{_duration(shown[key])}"
