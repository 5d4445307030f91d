"""What a worker believes of its peers, after their notices have come in a given order."""

from types import SimpleNamespace
from unittest.mock import AsyncMock

from sidecar.common import worker_name
from sidecar.worker.membership import absences
from sidecar.worker.membership.report import Extras, Notice, Report

OWN, WITNESS, EJECTED, UNDECIDED = range(1, 5)


def notice(worker, state):
    return Notice(worker_name(worker), Report(state, ""))


async def test_a_peers_own_word_replaces_what_a_third_has_passed_on(monkeypatch):
    passed_on = [notice(EJECTED, "ejected"), notice(UNDECIDED, "ejected")]
    reply = Report("serving", ""), Extras(absent_peers=passed_on)
    monkeypatch.setattr(absences, "ask_sidecar", AsyncMock(return_value=reply))
    own = Report("ejected", "")
    listed = SimpleNamespace(instances=[WITNESS], watch=AsyncMock())
    worker = absences.Absences(
        SimpleNamespace(worker_id=OWN, own_card=None),
        SimpleNamespace(endpoint=listed, read=AsyncMock(return_value={})),
        listed,
        lambda: own.state,
        lambda: own,
        AsyncMock(),
    )
    await worker.tell_news()
    assert (await worker.standing()).ejected == {worker_name(EJECTED), worker_name(UNDECIDED)}
    worker.hear(notice(UNDECIDED, "serving"), own)
    assert (await worker.standing()).ejected == {worker_name(EJECTED)}
