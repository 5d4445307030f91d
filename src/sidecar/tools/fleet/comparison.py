"""How the workers of a model differ, in their engines' settings and in their answers."""

from collections import defaultdict
from collections.abc import Iterable
from statistics import median_low

from sidecar.tools.fleet.survey import Member, grouped
from sidecar.worker.health.answers import NOTABLE_DISTANCE, distance
from sidecar.worker.membership.report import AnswerCheck

# The size of a cache varies a little with the memory that is free at the start.
_SAME_CACHE_FACTOR = 1.25
_NOISE_FACTOR = 4
_PEERS_COMPARED = 32


def distances(members: Iterable[Member]) -> dict[int, float]:
    """From each worker's answers to those of the others of its model. It is a median, so the
    workers that agree with most others are near."""
    found = {}
    for of_model in grouped(members, lambda member: member.report.model):
        checks = {m.worker_id: check for m in of_model if (check := m.report.answer_check)}
        for worker_id, own in checks.items():
            others = [c for c in checks.values() if c is not own and c.is_comparable_to(own)]
            # One that is known to be wrong says nothing of a worker that is not.
            others = [check for check in others if own.problem or not check.problem]
            each = (distance(own.answers, other.answers) for other in others[:_PEERS_COMPARED])
            if known := [value for value in each if value is not None]:
                found[worker_id] = round(median_low(known), 3)
    return found


def notable_distance(checks: Iterable[AnswerCheck]) -> float:
    """Engines whose own answers vary from check to check get a wider margin."""
    drifts = [check.drift for check in checks if check.drift is not None and not check.problem]
    noise = median_low(drifts) if len(drifts) > 1 else 0
    return max(NOTABLE_DISTANCE, _NOISE_FACTOR * noise)


def settings_groups(members: list[Member]) -> tuple[dict[int, str], dict[str, dict[str, str]]]:
    """Each worker's group, and for each group what sets it apart from others of its role."""
    groups: dict[int, str] = {}
    differences: dict[str, dict[str, str]] = {}
    known = (member for member in members if member.report.engine_settings)
    for of_role in grouped(known, lambda member: member.report.role):
        settings = _with_cache_sizes(of_role)
        keys = sorted({key for own in settings.values() for key in own})
        differing = [key for key in keys if len({own.get(key) for own in settings.values()}) > 1]
        alike = defaultdict(list)
        for worker_id, own in settings.items():
            alike[tuple((key, own.get(key, "unset")) for key in differing)].append(worker_id)
        for apart, workers in sorted(alike.items(), key=lambda group: -len(group[1])):
            name = str(len(set(groups.values())) + 1)
            groups |= dict.fromkeys(workers, name)
            differences |= {name: dict(apart)} if apart else {}
    return groups, differences


def _with_cache_sizes(members: list[Member]) -> dict[int, dict[str, str]]:
    """Without the engine's config, only its size shows a cache in FP8."""
    settings = {}
    usual = 0
    for member in sorted(members, key=lambda member: member.report.kv_cache_tokens or 0):
        tokens = member.report.kv_cache_tokens or 0
        usual = tokens if tokens > usual * _SAME_CACHE_FACTOR else usual
        size = {"tokens in the KV cache": f"about {usual}"} if usual else {}
        settings[member.worker_id] = member.report.engine_settings | size
    return settings
