"""Finds out whether a failure is this worker's, by sending the failed request here and to a peer.

A peer that answers it shows that the request is good, and that the fault is not common to all.
Both runs have the same worker for the other leg, so that one's faults count against neither.

The request goes to up to three peers that the router could have chosen. If one answers, both sides
repeat it, several times at once, for a few rounds.

Limits: a trial takes only the latest failure, so a frequent prompt that fails everywhere delays an
ejection. So do peers that are too busy to take its requests. A run that fails on a decode worker
may leave KV blocks to the timeout. Runs count in the token metrics, and fetch media anew.
"""

import asyncio
import random
import secrets
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from sidecar.common import REPLY_SECS, Role, worker_name
from sidecar.common.tasks import spawn
from sidecar.dynamo_io.errors import DynamoError, NoAnswer, Overloaded, Refused
from sidecar.dynamo_io.runtime import Endpoint
from sidecar.worker.membership.conflicts import CardSummary, sort_peers
from sidecar.worker.membership.peers import ListedWorkers, OtherLeg
from sidecar.worker.membership.registration import Registration
from sidecar.worker.membership.report import FailedRequest, Message, ask_sidecar
from sidecar.worker.requests.engine_checks import HEALTH_CHECK_REQUEST
from sidecar.worker.requests.handler import TRIAL_PREFIX, Handler
from sidecar.worker.translate.dynamo_request import prompt_ids
from sidecar.worker.translate.errors import ErrorKind, RequestError
from sidecar.worker.translate.stream import Chunk

# So many failures here with none there happen by chance once in 256 trials, at most.
FAILURES_TO_CONVICT = 8
_RUNS_AT_ONCE = 8
_MOST_ROUNDS = 5
# Some of them may be sick too.
_PEERS_ASKED = 3
# A run goes this far past the token at which the request failed.
_FURTHER_TOKENS = 8
# A run waits in the engine's queue, and a transfer may fail only at its timeout.
_RUN_SECS = 180
# The Rust sidecar insists on these keys.
_ONE_TOKEN = HEALTH_CHECK_REQUEST | {"model": "", "output_options": {}, "_HEALTH_CHECK": False}


@dataclass(frozen=True)
class _Failure:
    text: str
    # A refusal, an overload, a slow answer or the other leg's fault says nothing of a worker.
    counts: bool
    is_refusal: bool = False


@dataclass(frozen=True)
class _Trial:
    request: dict[str, Any]
    peers: list[int]
    # The worker for the other leg, if the request has one.
    partner: int | None


def _limited(request: dict[str, Any], tokens: int) -> dict[str, Any]:
    stopping = dict(request.get("stop_conditions") or {})
    stopping["max_tokens"] = tokens = min(stopping.get("max_tokens") or tokens, tokens)
    stopping["min_tokens"] = min(stopping.get("min_tokens") or 0, tokens) or None
    return request | {"stop_conditions": stopping}


def _on_any_rank(request: dict[str, Any]) -> dict[str, Any]:
    """For another worker, since the rank was chosen among ours."""
    routing = request.get("routing") or {}
    return request | {"routing": routing | {"dp_rank": None, "prefill_dp_rank": None}}


class Trials:
    """It runs on the event loop. Peers are asked as a frontend asks them, so any kind will do."""

    def __init__(
        self,
        registration: Registration,
        handler: Handler,
        peers: ListedWorkers,
        other_leg: OtherLeg | None,
        sidecars: Endpoint,
    ) -> None:
        self._registration = registration
        self._own_id = registration.worker_id
        self._handler = handler
        self._peers = peers
        self._other_leg = other_leg
        self._sidecars = sidecars
        self._is_prefill = bool(other_leg and other_leg.role is Role.DECODE)

    async def convict(self, failed: FailedRequest) -> str | None:
        """The evidence against this worker, if there is enough."""
        if not (trial := await self._prepare(failed)):
            return None
        good, _ = await self._ask_peers(trial)
        if good is None:
            await self._suspect_prefill(trial, failed)
            return None
        failures = []
        for round_number in range(1, _MOST_ROUNDS + 1):
            results = await self._run_on(trial, [self._own_id, good] * _RUNS_AT_ONCE)
            failures += [failure.text for failure in results[::2] if failure and failure.counts]
            if any(results[1::2]) or len(failures) < round_number:
                break
            if len(failures) >= FAILURES_TO_CONVICT:
                return (
                    f"a request failed here in {len(failures)} of {round_number * _RUNS_AT_ONCE} "
                    f"runs, and on worker {worker_name(good)} in none ({failures[-1]})"
                )
        return None

    async def still_fails(self, failed: FailedRequest) -> bool:
        """Not if the request has since become one that nobody answers."""
        if not (trial := await self._prepare(failed)):
            return False
        results = [await self._run(trial, self._own_id)]
        if not (results[0] and results[0].counts):
            results += await self._run_on(trial, [self._own_id] * _RUNS_AT_ONCE)
        failures = list(filter(None, results))
        if any(failure.counts for failure in failures):
            good, theirs = await self._ask_peers(trial)
            return good is not None or not any(failure.counts for failure in theirs)
        return len(failures) == len(results) and not any(failure.is_refusal for failure in failures)

    async def answers(self, peer: int) -> bool:
        """For a peer that stays listed when its engine is dead, as the Rust sidecar does."""
        with_handoff = {"prefill_result": True} if self._other_leg else {}
        trial = await self._prepare(FailedRequest(_ONE_TOKEN | with_handoff, 0))
        with suppress(asyncio.TimeoutError):
            # While the other leg is missing, no worker of ours is of any use.
            return not trial or not await asyncio.wait_for(self._run(trial, peer), REPLY_SECS)
        return False

    async def _ask_peers(self, trial: _Trial) -> tuple[int | None, list[_Failure]]:
        """The first that answers, and the failures until then. The other runs go on to their ends,
        so that their handoffs are claimed."""

        async def run(peer: int) -> tuple[int, _Failure | None]:
            return peer, await self._run(trial, peer)

        asked = random.sample(trial.peers, min(_PEERS_ASKED, len(trial.peers)))
        failures: list[_Failure] = []
        for ended in asyncio.as_completed([spawn(run(peer)) for peer in asked]):
            peer, failure = await ended
            if not failure:
                return peer, failures
            failures.append(failure)
        return None, failures

    async def _prepare(self, failed: FailedRequest) -> _Trial | None:
        """The request goes only to workers that the router could have chosen for it."""
        if not (own := self._registration.own_card):
            return None
        routing = failed.request.get("routing") or {}
        taints = set((routing.get("routing_constraints") or {}).get("required_taints") or ())

        async def allowed(workers: ListedWorkers) -> dict[int, CardSummary]:
            cards = await workers.read(anew=bool(taints))
            return {
                worker: card
                for worker, card in cards.items()
                if taints <= card.taints and card.model_name == own.model_name
                if not self._other_leg or card.transfer_domain == own.transfer_domain
            }

        peers = sort_peers(own, await allowed(self._peers))[0]
        peers = [peer for peer in peers if peer != self._own_id]
        if (chosen := routing.get("allowed_worker_ids")) is not None:
            peers = [peer for peer in peers if peer in chosen]
        partner = None
        if (leg := self._other_leg) and (self._is_prefill or failed.request.get("prefill_result")):
            cards = await allowed(leg.listed)
            partners = [worker for worker in cards if cards[worker].worker_type == leg.role.value]
            if not partners:
                return None
            # The one that had a part in the failure, where the router has named it.
            named = routing.get("prefill_worker_id")
            partner = named if named in partners else random.choice(partners)
        prompt = list(prompt_ids(failed.request.get("token_ids")))
        request = failed.request | {"token_ids": prompt, "prefill_result": None}
        return _Trial(_limited(request, failed.tokens + _FURTHER_TOKENS), peers, partner)

    async def _suspect_prefill(self, trial: _Trial, failed: FailedRequest) -> None:
        """A prefill never learns that its transfers fail."""
        if self._is_prefill or trial.partner not in self._sidecars.instances:
            return
        if (own := await self._run(trial, self._own_id)) and own.counts:
            suspect = FailedRequest(_on_any_rank(trial.request), failed.tokens)
            with suppress(DynamoError):  # the next trial tells it again
                await ask_sidecar(
                    self._sidecars, trial.partner, Message(suspect=suspect), REPLY_SECS
                )

    async def _run_on(self, trial: _Trial, workers: list[int]) -> list[_Failure | None]:
        return await asyncio.gather(*(self._run(trial, worker) for worker in workers))

    async def _run(self, trial: _Trial, worker: int) -> _Failure | None:
        request = trial.request
        legs = [(self._peers.endpoint, worker)]
        if self._other_leg and trial.partner is not None:
            legs.insert(int(self._is_prefill), (self._other_leg.listed.endpoint, trial.partner))
        # Whose error it would be.
        running = legs[0][1]
        try:
            if len(legs) == 2:
                chunks = await self._send(*legs[0], _limited(request, 1))
                # The first token may have ended the answer.
                if not (handoff := chunks[0].get("disaggregated_params")):
                    return None
                request = request | {"prefill_result": {"disaggregated_params": handoff}}
                running = legs[1][1]
            await self._send(*legs[-1], request)
        except RequestError as error:
            is_refusal = error.kind is ErrorKind.REJECTED
            return _Failure(str(error), error.may_be_engines_fault, is_refusal)
        except (Refused, Overloaded, NoAnswer, asyncio.TimeoutError) as error:
            return _Failure(str(error), counts=False, is_refusal=isinstance(error, Refused))
        except DynamoError as error:
            # A transfer fails on the decode leg, whichever leg is at fault.
            is_transfer = self._is_prefill and "transfer" in str(error).lower()
            return _Failure(str(error), counts=running == worker or is_transfer)
        return None

    async def _send(self, endpoint: Endpoint, worker: int, request: dict[str, Any]) -> list[Chunk]:
        name = f"{TRIAL_PREFIX}{secrets.token_hex(8)}"
        if worker == self._own_id:
            return await asyncio.wait_for(self._handler.run_trial(request, name), _RUN_SECS)
        chunks = await endpoint.ask(worker, _RUN_SECS, _on_any_rank(request), name)
        if not any(chunk.get("finish_reason") in ("length", "stop", "eos") for chunk in chunks):
            raise DynamoError("its answer was cut short")
        return chunks
