"""What is wrong with a fleet, each with its remedy. It has no I/O."""

import math
from collections.abc import Iterable, Iterator
from statistics import median

from sidecar.common import printable, worker_name
from sidecar.tools import Finding
from sidecar.tools.fleet import comparison
from sidecar.tools.fleet.survey import SILENT, UNLISTED, Member, Survey, by_model, grouped, title_of
from sidecar.worker.membership.conflicts import find_conflicts
from sidecar.worker.membership.report import Report

_READ_STATUS = "It joins by itself once that is mended."
# By state: the kind of finding, and what to do.
_STATES = {
    "waiting": ("waiting", _READ_STATUS),
    "withdrawn": ("withdrawn", _READ_STATUS),
    "ejected": ("ejected", "Read its engine's log. To keep it out meanwhile, cordon it."),
    UNLISTED: ("withdrawn", "Read its log, and check its engine."),
    SILENT: (
        "no_answer",
        "Check that it runs, that it can connect to this host, and that this command has its "
        "--request-plane and --response-plane. A sidecar that was killed is listed until its "
        "lease ends.",
    ),
}
# Fewer say too little of a worker.
_LEAST_REQUESTS = 5
_LEAST_REQUESTS_FOR_TIMES = 20
_FAILING_SHARE = 0.25
_SLOW_FACTOR = 3
# Each time that is compared, and the least difference that matters.
_TIMES = {
    "inter_token_secs": ("between tokens", 0.005),
    "first_token_secs": ("to the first token", 0.1),
    "inter_token_p90_secs": ("between tokens in one request of ten", 0.02),
    "first_token_p90_secs": ("to the first token in one request of ten", 1),
}
# A peer has a like load if it has at least this share of each of these figures.
_LIKE_SHARE = 2 / 3
_LOAD = ("requests_per_second", "mean_computed_tokens", "mean_output_tokens")


def _names(members: Iterable[Member]) -> list[str]:
    return sorted(worker_name(member.worker_id) for member in members)


def find_problems(survey: Survey) -> Iterator[Finding]:
    if error := survey.discovery_problem:
        yield Finding("discovery", [], error.cause, f"{error.remedy[0].upper()}{error.remedy[1:]}.")
    elif not survey.members:
        yield Finding(
            "no_worker",
            [],
            f"no worker was found in {survey.looked_in}",
            "Use the workers' --discovery-backend, its variables and --namespace.",
        )
    for member in survey.members:
        yield from _of_worker(member)
        yield from _unrelayed_ranks(member, survey.members)
    for members in grouped(survey.members, lambda member: member.report.endpoint):
        yield from _rejected_cards(members)
    distances = comparison.distances(survey.members)
    # A rollout puts its workers into a namespace of their own.
    for members in grouped(survey.members, lambda member: member.report.model):
        yield from _all_cordoned(members)
        yield from _of_answers(members, distances)
    for members in by_model(survey.members):
        yield from _blocks(members)
    for members in by_model(member for member in survey.members if member.takes_requests):
        yield from _failing_or_slow(members)
        yield from (of_legs := list(_of_legs(members)))
        # A missing leg is reason enough for a frontend not to list the model.
        if not any(finding.check.startswith("no_") for finding in of_legs):
            yield from _unlisted_model(members, survey.frontend_models)
    if survey.frontend_problem:
        remedy = "Check that it runs, and --frontend-url."
        yield Finding("frontend", [], survey.frontend_problem, remedy)


def _of_worker(member: Member) -> Iterator[Finding]:
    report = member.report
    names = _names([member])
    if report.state in _STATES:
        kind, remedy = _STATES[report.state]
        problem = f"it is {report.state}: {printable(report.reason, 1500)}"
        yield Finding("card_conflict" if report.card_conflict else kind, names, problem, remedy)
    elif report.state == "serving" and report.kv_event_ranks_down:
        yield Finding(
            "kv_events",
            names,
            f"the KV events of {report.kv_event_ranks_down} of its ranks cannot be read, so the "
            "router does not know their caches",
            "Its log has their addresses; check that they can be reached.",
        )


def _all_cordoned(members: list[Member]) -> Iterator[Finding]:
    cordoned = [member for member in members if member.report.state == "cordoned"]
    if cordoned and not any(m.takes_requests and m.report.role != "relay" for m in members):
        problem = f"{title_of(members[0])} has no worker that serves, so its requests fail"
        yield Finding("cordoned", _names(cordoned), problem, "Uncordon one, or start another.")


def _blocks(members: list[Member]) -> Iterator[Finding]:
    blocks = {block.id: block for member in members for block in member.report.blocked_requests}
    for block in blocks.values():
        name = printable(block.id, 16)
        yield Finding(
            "blocked",
            [],
            f"{title_of(members[0])} refuses one request for {math.ceil(block.secs_left / 60)} "
            f"more minutes, since engines have failed while they ran it (block {name})",
            f"The sidecars' logs have its request id beside {name}, and the engines' logs the "
            f"cause. Once that is mended, run `trtllm-sidecar unblock {name}`.",
        )


def _of_answers(members: list[Member], distances: dict[int, float]) -> Iterator[Finding]:
    checks = {m.worker_id: check for m in members if (check := m.report.answer_check)}
    wrong = {worker_id: check for worker_id, check in checks.items() if check.problem}
    for member in members:
        if member.worker_id in wrong and member.report.state != "ejected":
            check = wrong[member.worker_id]
            others = [peer for peer in checks.values() if peer is not check and peer.answers]
            problem = printable(check.problem)
            remedy = "Keep it cordoned while you read its engine's log and restart the engine."
            if not check.has_fault and all(peer.problem for peer in others):
                problem += ". No peer does better, so that may be the model's own way"
                remedy = (
                    "Ask it a question, and read the answer. If that is right, these checks do not "
                    "suit the model; pass --answer-check-secs 0."
                )
            yield Finding("wrong_answers", _names([member]), problem, remedy)
    compared = [m for m in members if m.worker_id in distances and m.worker_id not in wrong]
    limit = comparison.notable_distance(checks.values())
    if far := [member for member in compared if distances[member.worker_id] > limit]:
        farthest = max(distances[member.worker_id] for member in far)
        problem = f"the answers differ from the other workers', by a distance of {farthest:.2f}"
        if 2 * len(far) > len(compared):
            problem += ". There is no majority, so nothing says which are right"
        remedy = (
            "Other weights, another quantization or another GPU would explain that. Otherwise, "
            "cordon the worker, and check its engine."
        )
        yield Finding("different_answers", _names(far), problem, remedy)


def _failing_or_slow(members: list[Member]) -> Iterator[Finding]:
    busy = [member for member in members if (member.report.recent_requests or 0) >= _LEAST_REQUESTS]
    timed = [m.report for m in busy if (m.report.recent_requests or 0) >= _LEAST_REQUESTS_FOR_TIMES]
    for member in busy:
        report = member.report
        if (share := report.error_share or 0) >= _FAILING_SHARE:
            yield Finding(
                "failing",
                _names([member]),
                f"{share:.0%} of its requests of the last minute have failed on it",
                "Its log has each cause. It is not ejected if its peers fail them too, if it is "
                "only overloaded, or if too few workers would be left.",
            )
        peers = [p for p in timed if p is not report and _has_like_load(p, report)]
        if report in timed and (problem := _slowness(report, peers)):
            remedy = (
                "Unless its GPUs or settings are meant to be slower, cordon it, and check them "
                "for throttling and for other work."
            )
            yield Finding("slow", _names([member]), problem, remedy)


def _has_like_load(peer: Report, own: Report) -> bool:
    """Open requests are no measure, since a worker has many of them for being slow."""
    figures = ((getattr(peer, name) or 0, getattr(own, name) or 0) for name in _LOAD)
    return peer.role == own.role and all(theirs >= _LIKE_SHARE * ours for theirs, ours in figures)


def _slowness(report: Report, peers: list[Report]) -> str | None:
    for name, (what, least_difference) in _TIMES.items():
        own = getattr(report, name)
        theirs = [secs for peer in peers if (secs := getattr(peer, name)) is not None]
        if (
            own
            and theirs
            and own >= max(_SLOW_FACTOR * median(theirs), median(theirs) + least_difference)
        ):
            return (
                f"it takes {own * 1000:.0f} ms {what}, and its peers at a like load take "
                f"{median(theirs) * 1000:.0f} ms"
            )
    return None


def _unrelayed_ranks(leader: Member, members: list[Member]) -> Iterator[Finding]:
    if not leader.takes_requests or not leader.report.ranks_for_relays:
        return
    name = worker_name(leader.worker_id)
    relays = (member.report for member in members if member.report.leader_id_hex == name)
    missing = leader.report.ranks_for_relays - sum(relay.kv_event_ranks or 0 for relay in relays)
    if missing > 0:
        yield Finding(
            "kv_events",
            [name],
            f"no sidecar relays the KV events of {missing} of its ranks, so the router does not "
            "know their caches",
            "Run a sidecar with --relay-only on each further node, or leave out "
            "--kv-events-local-only.",
        )


def _rejected_cards(members: list[Member]) -> Iterator[Finding]:
    """Our own sidecars report a conflict themselves. Other workers register all the same."""
    cards = {member.worker_id: member.card for member in members if member.card}
    for worker_id, card in cards.items():
        if card.is_ours:
            continue
        peers = {peer: theirs for peer, theirs in cards.items() if peer != worker_id}
        if conflicts := find_conflicts(card, peers):
            yield Finding(
                "card_conflict",
                [worker_name(worker_id)],
                conflicts[min(conflicts)],
                "The frontend sends requests only to workers with the card that it saw first; "
                "its log names the one that it rejects.",
            )


def _of_legs(members: list[Member]) -> Iterator[Finding]:
    prefills = [member for member in members if member.report.role == "prefill"]
    decodes = [member for member in members if member.report.role == "decode"]
    for present, other, lacking in ((prefills, decodes, "decode"), (decodes, prefills, "prefill")):
        if present and not other:
            yield Finding(
                f"no_{lacking}",
                _names(present),
                f"{title_of(members[0])} has no {lacking} worker that serves, so the frontend "
                "answers no request for it",
                f"Start a {lacking} worker in that namespace, or mend the one that is there.",
            )
    longest = max((member.report.context_length or 0 for member in prefills), default=0)
    if short := [member for member in decodes if (member.report.context_length or 0) < longest]:
        yield Finding(
            "short_decode_context",
            _names(short),
            f"the decode context length is {short[0].report.context_length}, and the prefill's "
            f"is {longest}, so longer prompts are refused",
            f"Give the decode engines and their sidecars a context length of at least {longest}.",
        )


def _unlisted_model(members: list[Member], listed: list[str] | None) -> Iterator[Finding]:
    with_routes = [
        member
        for member in members
        if member.card and member.card.endpoint_types and member.report.role != "prefill"
    ]
    if listed is not None and with_routes and members[0].report.model not in listed:
        yield Finding(
            "model_not_listed",
            _names(with_routes),
            f"the frontend does not list {title_of(members[0])}",
            "Give it the same discovery backend, and no other --namespace. If it has those, its "
            "log says why it cannot load the model.",
        )
