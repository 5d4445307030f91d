"""Which workers of our role are ejected or cordoned, so that too many never are.

Kubernetes discovery hides such a worker, which can still call the others. So it tells them, and
they keep its word. A worker that means to leave tells them first and counts afterwards: of two
that do so together, at least one then sees the other.
"""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from itertools import compress

from sidecar.common import REPLY_SECS, worker_name
from sidecar.dynamo_io.errors import DynamoError
from sidecar.dynamo_io.runtime import Endpoint
from sidecar.worker.membership.conflicts import sort_peers
from sidecar.worker.membership.peers import ListedWorkers
from sidecar.worker.membership.registration import Registration
from sidecar.worker.membership.report import Message, Notice, Reply, Report, ask_sidecar

_ABSENT_STATES = ("ejected", "cordoned")
# Dynamo logs a few lines for each call, so they are rare. A change is told at once.
_REPEAT_SECS = 20
_NOTICE_LASTS_SECS = 3 * _REPEAT_SECS
# For which a peer that has answered a request is taken to serve.
_ANSWER_LASTS_SECS = 5
# Of the peers that must be sent one, in case some are dead.
_SPARE_PEERS = 2


@dataclass(frozen=True)
class Standing:
    """The other workers of our role and model, by their names."""

    # Enough of them to tell whether one more may leave, and not always all.
    serving: set[str]
    ejected: set[str]


@dataclass(eq=False)
class Absences:
    """Owns the notices in both directions, on the event loop."""

    registration: Registration
    peers: ListedWorkers
    sidecars: Endpoint
    state: Callable[[], str]
    report: Callable[[], Report]
    # Sends a request to a peer that is not ours, and so cannot be asked.
    answers: Callable[[int], Awaitable[bool]]

    def __post_init__(self) -> None:
        self._answered_at: dict[int, float] = {}
        self._name = worker_name(self.registration.worker_id)
        self._heard: dict[str, tuple[Notice, float]] = {}
        # To our latest notice. None is for a sidecar that gave no reply.
        self._replies: dict[int, Reply | None] = {}
        # The states in those replies. Two hidden workers know of each other only through a third.
        self._second_hand: dict[str, str] = {}
        self._told_absent_as: str | None = None
        self._told_at = -math.inf
        self._telling = asyncio.Lock()

    @property
    def notices(self) -> list[Notice]:
        oldest = time.monotonic() - _NOTICE_LASTS_SECS
        self._heard = {name: heard for name, heard in self._heard.items() if heard[1] > oldest}
        return [notice for notice, _ in self._heard.values()]

    def names(self) -> list[str]:
        return [notice.worker_id_hex for notice in self.notices]

    def hear(self, notice: Notice, own: Report) -> None:
        report = notice.report
        if report.state in _ABSENT_STATES and (report.model, report.role) == (own.model, own.role):
            self._heard[notice.worker_id_hex] = notice, time.monotonic()
        else:
            self._heard.pop(notice.worker_id_hex, None)
            self._second_hand.pop(notice.worker_id_hex, None)

    async def standing(self, unwell: Collection[int] = (), *, cautious: bool = False) -> Standing:
        """A listed peer's notice may come to nothing, so only the `cautious` count it as out."""
        cards = await self.peers.read()
        own = self.registration.own_card
        absent = {notice.worker_id_hex: notice.report.state for notice in self.notices}
        alike = sort_peers(own, cards)[0] if own else ()
        left_out = {self._name, *absent} if cautious else {self._name}
        present = {peer for peer in alike if worker_name(peer) not in left_out}
        states = self._second_hand | absent
        ejected = {name for name, state in states.items() if state == "ejected"}
        ejected -= {self._name, *map(worker_name, present)}
        others = present.difference(self.sidecars.instances)
        serving = present.difference(others, unwell)
        if (lacking := len(ejected) + 1 - len(serving)) > 0:
            serving |= await self._that_answer(sorted(others)[: lacking + _SPARE_PEERS])
        return Standing(set(map(worker_name, serving)), ejected)

    async def _that_answer(self, peers: list[int]) -> set[int]:
        oldest = time.monotonic() - _ANSWER_LASTS_SECS
        if not self._answered_at.keys() & set(peers) or min(self._answered_at.values()) < oldest:
            answered = await asyncio.gather(*map(self.answers, peers))
            self._answered_at = dict.fromkeys(compress(peers, answered), time.monotonic())
        return self._answered_at.keys() & set(peers)

    @asynccontextmanager
    async def about_to_be(self, state: str) -> AsyncIterator[Standing]:
        """Enter that state within the block, or else the peers are told that nothing came of it."""
        async with self._telling:
            await self._tell(replace(self.report(), state=state))
            # The notice that follows has the reason.
            self._told_at = -math.inf
            self._answered_at.clear()
            replies = self._replies.items()
            unwell = [peer for peer, reply in replies if not reply or reply[0].state != "serving"]
            yield await self.standing(unwell, cautious=True)

    async def keep_up(self) -> None:
        """Call this often, since Dynamo does not say when a peer has come."""
        with suppress(DynamoError):  # the discovery monitor reports it
            await self.sidecars.watch()
            await self.tell_news()

    async def tell_news(self) -> None:
        async with self._telling:
            absent_as = state if (state := self.state()) in _ABSENT_STATES else None
            if absent_as != self._told_absent_as or (absent_as and self._is_repeat_due):
                await self.peers.endpoint.watch()
                await self._tell(self.report())

    @property
    def _is_repeat_due(self) -> bool:
        is_old = time.monotonic() > self._told_at + _REPEAT_SECS
        return is_old or not self._listeners <= self._replies.keys()

    @property
    def _listeners(self) -> set[int]:
        absent = {notice.worker_id_hex for notice in self.notices}
        listed = set(self.peers.endpoint.instances)
        others = set(self.sidecars.instances) - {self.registration.worker_id}
        return {worker for worker in others if worker in listed or worker_name(worker) in absent}

    async def _tell(self, report: Report) -> None:
        message = Message(notice=Notice(self._name, report))

        async def reply_of(worker_id: int) -> Reply | None:
            with suppress(DynamoError):
                return await ask_sidecar(self.sidecars, worker_id, message, REPLY_SECS / 2)
            return None

        self._told_absent_as = report.state if report.state in _ABSENT_STATES else None
        self._told_at = time.monotonic()
        listeners = list(self._listeners)
        replies = await asyncio.gather(*map(reply_of, listeners))
        self._replies = dict(zip(listeners, replies, strict=True))
        self._second_hand = {
            notice.worker_id_hex: notice.report.state
            for _, extras in filter(None, replies)
            for notice in extras.absent_peers
        }
