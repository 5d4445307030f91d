"""Our peers and the other leg's workers: who is listed, and with which card."""

import asyncio
import random
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass

from sidecar.common import POLL_SECS, REPLY_SECS, Role, worker_name
from sidecar.common.tasks import every, spawn
from sidecar.dynamo_io.cards import CardWatch, Json
from sidecar.dynamo_io.errors import DynamoError
from sidecar.dynamo_io.runtime import Endpoint
from sidecar.worker.config import Config
from sidecar.worker.membership.conflicts import CardSummary, sort_peers, summaries
from sidecar.worker.membership.report import Message, Reply, ask_sidecar
from sidecar.worker.translate.dynamo_request import HEALTH_CHECK_REQUEST

# The two legs are often started together, and one is always first.
_OTHER_LEG_WAIT_SECS = 5
_PEERS_TRIED = 3
# The Rust sidecar insists on these keys.
_ONE_TOKEN = HEALTH_CHECK_REQUEST | {"model": "", "output_options": {}}


class ListedWorkers:
    """The workers on an endpoint, with their cards. Reading cards is costly, so it is done only
    for a worker that has joined."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self._known: dict[int, CardSummary] = {}
        # Those that were listed when the cards were last read.
        self._looked_for: set[int] = set()
        self._reading: asyncio.Future[None] | None = None

    @property
    def cards(self) -> dict[int, CardSummary]:
        """As of the last `read`."""
        listed = self.endpoint.instances
        return {worker: self._known[worker] for worker in listed if worker in self._known}

    @property
    def knows_all(self) -> bool:
        """A worker without a card gets no request. If it is returning, the next read finds it."""
        return bool(self._known) and self._looked_for.issuperset(self.endpoint.instances)

    def reading(self, *, anew: bool = False) -> "asyncio.Future[None]":
        """Callers that come together share one."""
        if self._reading is None or self._reading.done():
            self._reading = spawn(self._read(anew))
        return self._reading

    async def read(self, *, anew: bool = False) -> dict[int, CardSummary]:
        await asyncio.shield(self.reading(anew=anew))
        return self.cards

    async def _read(self, anew: bool) -> None:
        with suppress(DynamoError):  # the discovery monitor reports what fails here
            await self.endpoint.watch()
            # A worker that comes back may have another card.
            self._known = self.cards
            self._looked_for &= (listed := set(self.endpoint.instances))
            if anew or listed - self._known.keys():
                with closing(CardWatch(self.endpoint)) as watch:
                    self._known = summaries(await watch.read())
            self._looked_for = listed


class OtherLeg:
    """A prefill's decode workers, or the reverse. Their absence is only a warning: if each leg
    waited for the other before it was listed, neither ever would be."""

    def __init__(self, sidecars: Endpoint, config: Config) -> None:
        self.role = Role.DECODE if config.disaggregation_mode is Role.PREFILL else Role.PREFILL
        self.listed = ListedWorkers(Endpoint(sidecars.runtime, config.usual_path(self.role)))
        self._sidecars = sidecars
        # Of each sidecar that has been asked: its endpoint, if it has that role.
        self._paths: dict[int, str | None] = {}
        self._aliases = config.aliases
        self._alone_secs = 0

    @property
    def cards(self) -> list[CardSummary]:
        """Aggregated and decode workers share an endpoint, so only their cards tell them apart."""
        return [card for card in self.listed.cards.values() if card.worker_type == self.role.value]

    async def read(self) -> None:
        """Under a component of its own, only its sidecar can say where the other leg is."""
        await self.listed.read()
        if self.cards:
            return
        sidecars = self._sidecars.instances
        self._paths = {worker: self._paths[worker] for worker in sidecars if worker in self._paths}
        await asyncio.gather(*(self._ask_path(w) for w in sidecars if w not in self._paths))
        known = self.listed.endpoint.path
        namespace = known.partition(".")[0]
        found = [path for path in self._paths.values() if path and path.startswith(f"{namespace}.")]
        if found and known not in found:
            self.listed = ListedWorkers(Endpoint(self._sidecars.runtime, min(found)))
            await self.listed.read()

    async def _ask_path(self, worker_id: int) -> None:
        with suppress(DynamoError):
            report, _ = await ask_sidecar(self._sidecars, worker_id, Message(), 2 * POLL_SECS)
            self._paths[worker_id] = report.endpoint if report.role == self.role.value else None

    def warnings(self) -> Iterator[str]:
        if self._alone_secs >= _OTHER_LEG_WAIT_SECS:
            yield (
                f"no {self.role} worker is listed at {self.listed.endpoint.path}. Without one, the "
                "frontend answers no request for this model in this namespace, not even from "
                "aggregated workers; start one, or check why it is not ready"
            )
        if any(card.aliases != self._aliases for card in self.cards):
            yield (
                "prefill and decode have different --model-aliases, and the frontend serves only "
                "those that both name; give both the same"
            )

    async def watch(self, is_serving: Callable[[], bool]) -> None:
        def count() -> None:
            self._alone_secs = 0 if self.cards else self._alone_secs + is_serving()

        await every(1, self.read, count)


@dataclass
class Peers:
    """The workers that can do this one's work, and the calls to them."""

    listed: ListedWorkers
    other_leg: OtherLeg | None
    sidecars: Endpoint
    own_card: Callable[[], CardSummary | None]
    # The names of those that have said that they leave.
    absent: Callable[[], Collection[str]]

    @property
    def endpoint(self) -> Endpoint:
        return self.listed.endpoint

    async def allowed(self, routing: Json) -> dict[int, CardSummary]:
        """Those that the router could have chosen for a request with that `routing`."""
        taints = set((routing.get("routing_constraints") or {}).get("required_taints") or ())
        cards = await self.listed.read(anew=bool(taints))
        if not (own := self.own_card()):
            return {}
        chosen = routing.get("allowed_worker_ids")
        absent = self.absent()
        return {
            peer: cards[peer]
            for peer in sort_peers(own, cards)[0]
            if peer != self.endpoint.worker_id and worker_name(peer) not in absent
            if taints <= cards[peer].taints and (chosen is None or peer in chosen)
            if not self.other_leg or cards[peer].transfer_domain == own.transfer_domain
        }

    async def count_other_leg(self) -> int:
        if not self.other_leg:
            return 0
        await self.other_leg.listed.read()
        return len(self.other_leg.cards)

    async def tell(self, worker_id: int, message: Message) -> Reply | None:
        """None if that is no sidecar of ours, or gives no reply."""
        if worker_id in self.sidecars.instances:
            with suppress(DynamoError):
                return await ask_sidecar(self.sidecars, worker_id, message, 2 * POLL_SECS)
        return None

    async def ask_some(self, message: Message, count: int) -> dict[int, Reply]:
        peers = list(await self.allowed({}))
        asked = random.sample(peers, min(count, len(peers)))
        replies = await asyncio.gather(*(self.tell(peer, message) for peer in asked))
        return {peer: reply for peer, reply in zip(asked, replies, strict=True) if reply}

    async def any_answers(self, timeout_secs: float) -> bool:
        peers = list(await self.allowed({}))
        asked = random.sample(peers, min(_PEERS_TRIED, len(peers)))
        for answer in asyncio.as_completed([spawn(self.answers(p, timeout_secs)) for p in asked]):
            if await answer:
                return True
        return False

    async def answers(self, peer: int, timeout_secs: float = REPLY_SECS) -> bool:
        """Asks for one token. The Rust sidecar stays listed when its engine is dead."""
        try:
            chunks = await self.endpoint.ask(peer, timeout_secs, _ONE_TOKEN)
        except DynamoError:
            return False
        # A Rust prefill worker holds blocks even for this, until a decode worker claims them.
        if self.other_leg and chunks and (handoff := chunks[0].get("disaggregated_params")):
            cards = await self.other_leg.listed.read()
            leg = _ONE_TOKEN | {"prefill_result": {"disaggregated_params": handoff}}
            for decode in [worker for worker in cards if cards[worker].worker_type == "decode"][:1]:
                with suppress(DynamoError):
                    await self.other_leg.listed.endpoint.ask(decode, timeout_secs, leg)
        return any(chunk.get("finish_reason") in ("length", "stop", "eos") for chunk in chunks)
