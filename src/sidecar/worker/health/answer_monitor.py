"""Sends the engine our own prompts now and then, and says when its answers are wrong."""

import logging
import math
import secrets
import time
import zlib
from dataclasses import replace

from sidecar.common import Role
from sidecar.common.tasks import wait_until
from sidecar.worker.engine_settings import EngineSettings
from sidecar.worker.health import answers
from sidecar.worker.health.answers import Answers, Prompt
from sidecar.worker.health.engine_monitor import TICK_SECS, EngineMonitor
from sidecar.worker.health.states import Check, Health, State
from sidecar.worker.membership.peers import Peers
from sidecar.worker.membership.report import Answer, AnswerCheck, Message
from sidecar.worker.requests.engine_checks import QUEUE_SECS, EngineChecks, ask_engine
from sidecar.worker.requests.open_requests import OpenRequests
from sidecar.worker.requests.recovery import Counts
from sidecar.worker.translate.errors import ErrorKind, RequestError

logger = logging.getLogger(__name__)

# So many checks in a row must be wrong.
_REPEATS = 2
# Between checks while requests fail, and while the worker is ejected for its answers.
_SOON_SECS = 10
_AFTER_NAN_SECS = 1
# An engine in which a request has waited this long has a queue.
_FULL_AFTER_SECS = 2
_PEERS_ASKED = 8
# An engine that has never given logprobs may fail whole batches for them.
_LOGPROB_TRIES = 3
_COPIES_NOTHING = "its engine fails to copy even a short sequence"


class AnswerMonitor:
    """Owns the checks of answers, on the event loop. One request of theirs runs at a time."""

    def __init__(
        self,
        health: Health,
        engine: EngineMonitor,
        requests: OpenRequests,
        checks: EngineChecks,
        counts: Counts,
        peers: Peers,
    ) -> None:
        self._health = health
        self._engine = engine
        self._requests = requests
        self._checks = checks
        self._counts = counts
        self._peers = peers
        self._prompts: dict[str, Prompt] = {}
        self._engine_id: str | None = None
        self._due_at = self._began_at = self._hurried_at = -math.inf
        self._incidents = self._nans = 0
        self._period_secs = self._yields_until = math.inf
        # Whether any engine of ours has given logprobs, and why this one is asked for none.
        self._has_had_logprobs = False
        self._logprob_failures = 0
        self._logprobs_error: RequestError | None = None
        self._start_over()

    def _start_over(self) -> None:
        self._latest = AnswerCheck()
        self._earlier: Answers = {}
        self._checked_at = self._wrong_since = 0.0
        self._wrong_checks = 0
        self._rank = 0
        self._is_weighed = False
        self._evidence: str | None = None

    @property
    def report(self) -> AnswerCheck:
        age = round(time.monotonic() - self._checked_at, 2) if self._latest.answers else None
        return replace(self._latest, age_secs=age)

    @property
    def problem(self) -> str | None:
        return self._latest.problem

    def check_unless_within(self, secs: float) -> None:
        """For a peer that wants to know whether we have its fault too."""
        if self._began_at < time.monotonic() - secs:
            self._due_at = -math.inf

    async def run(self, prompts: dict[str, Prompt], period_secs: float) -> None:
        """Runs until cancelled."""
        self._prompts = prompts
        self._period_secs = period_secs
        while True:
            await wait_until(self._is_due, changed=TICK_SECS)
            self._began_at = time.monotonic()
            self._due_at = self._began_at + period_secs
            assert self._engine.settings
            await self._check(self._engine.settings)
            self._yields_until = math.inf

    def _is_due(self) -> bool:
        if not ((settings := self._engine.settings) and self._health.passes(Check.ENGINE)):
            return False
        if (engine_id := settings.engine.server.instance_id) != self._engine_id:
            self._engine_id = engine_id
            self._start_over()
            self._due_at = -math.inf
            if self._logprob_failures < _LOGPROB_TRIES:
                self._logprobs_error = None
        now = time.monotonic()
        is_out = self.problem and self._health.state is State.EJECTED
        counts = self._counts
        has_failed = counts.incidents != self._incidents
        is_new_nan = counts.nans != self._nans and not self.problem
        pause = _AFTER_NAN_SECS if is_new_nan else _SOON_SECS
        if (is_out or has_failed or is_new_nan) and now >= self._hurried_at + pause:
            self._hurried_at = self._due_at = now
            self._incidents = counts.incidents
            self._nans = counts.nans
            if counts.failed_rank is not None and not self._wrong_checks:
                self._rank = counts.failed_rank % settings.ranks
        if now < self._due_at:
            return False
        self._yields_until = min(self._yields_until, now + self._period_secs)
        return not self._must_yield(settings)

    def _must_yield(self, settings: EngineSettings) -> bool:
        """To a full engine, but not for ever: one that never writes an end token fills up."""
        if time.monotonic() >= self._yields_until:
            return False
        calls = self._requests.calls
        queued_before = time.monotonic() - _FULL_AFTER_SECS
        has_queue = any(not call.tokens and call.sent_at < queued_before for call in calls)
        return has_queue or 0 < settings.engine.batch_size * settings.ranks <= len(calls)

    def _obstacle(self, settings: EngineSettings) -> str | None:
        if self._checks.only_prefills(settings):
            return "its engine takes only prefills"
        parallelism = settings.engine.server.parallelism
        decodes = settings.config.disaggregation_mode is Role.DECODE
        if decodes and parallelism.decode_context_parallel_size > 1:
            return "a decode engine with context parallelism cannot compute a prompt by itself"
        return None

    async def _check(self, settings: EngineSettings) -> None:
        without: list[str] = []
        found: dict[str, Answer] = {}
        if obstacle := self._obstacle(settings):
            self._note(found, [f"its answers are not checked, since {obstacle}"])
            return
        has_failed = self._logprobs_error and self._logprobs_error.kind is ErrorKind.FAILED
        if has_failed and self._logprob_failures < _LOGPROB_TRIES:
            self._logprobs_error = None
        salt = secrets.token_hex(16)
        if kept_prompts := self._requests.kv.prompts:
            kept_prompts.own_salts.append(salt)
        for name, prompt in self._prompts.items():
            if self._logprobs_error and not prompt.copy:
                continue
            await wait_until(lambda: not self._must_yield(settings), changed=TICK_SECS)
            try:
                found[name], cached_tokens = await self._answer(settings, prompt, salt)
            except RequestError as error:
                if error.kind is not ErrorKind.REJECTED:
                    # Ejection and the engine's monitor judge failures. This says nothing.
                    note = f"the latest check of its answers has failed: {error.cause}"
                    self._latest = replace(self._latest, without=[note])
                    logger.info("%s", note)
                    return
                without.append(f"its answer to the prompt '{name}' is not checked: {error.cause}")
                continue
            if name == answers.CACHED and not cached_tokens:
                without.append("its cache is not checked, since a repeated prompt found nothing")
        if self._logprobs_error:
            cause = self._logprobs_error.cause
            without.append(f"only its certain answers are checked, without logprobs: {cause}")
        if settings is self._engine.settings:
            self._note(found, without)
            # A rank that looks wrong is asked until it is right again.
            self._rank = (self._rank + (not self._wrong_checks)) % settings.ranks

    async def _answer(
        self, settings: EngineSettings, prompt: Prompt, salt: str
    ) -> tuple[Answer, int]:
        """Also gives the number of tokens that were cached."""
        wants_logprobs = self._logprobs_error is None
        raw = {
            "token_ids": prompt.ids,
            "sampling_options": {"temperature": 0},
            "stop_conditions": {"max_tokens": answers.ANSWER_TOKENS, "ignore_eos": True},
            "output_options": {"logprobs": answers.CANDIDATES if wants_logprobs else None},
            "routing": {
                "dp_rank": self._rank,
                "cache_salt": salt if settings.engine.takes_salt else None,
            },
        }
        try:
            chunks = await ask_engine(self._requests.pool, settings, raw, QUEUE_SECS, "check")
        except RequestError as error:
            if error.is_nan:
                return Answer([], [], prompt.is_copied_by([]), is_nan=True), len(prompt.ids)
            is_new_failure = error.kind is ErrorKind.FAILED and not self._has_had_logprobs
            is_refusal = error.kind is ErrorKind.REJECTED and "logprob" in error.cause
            if not (wants_logprobs and (is_refusal or is_new_failure)):
                raise
            self._logprob_failures += is_new_failure
            self._logprobs_error = error.detached()
            return await self._answer(settings, prompt, salt)
        self._has_had_logprobs |= wants_logprobs
        tokens = [token for chunk in chunks for token in chunk["token_ids"]]
        chosen = (logprob for chunk in chunks for logprob in chunk.get("log_probs", ()))
        tops = (top for chunk in chunks for top in chunk.get("top_logprobs", ()))
        logprobs = [
            list(({c["token_id"]: round(c["logprob"], 3) for c in top} | {token: own}).items())
            for token, own, top in zip(tokens, chosen, tops, strict=False)
        ]
        details = chunks[-1]["completion_usage"].get("prompt_tokens_details") or {}
        answer = Answer(tokens, logprobs, prompt.is_copied_by(tokens))
        return answer, details.get("cached_tokens", 0)

    def _note(self, found: dict[str, Answer], without: list[str]) -> None:
        is_mended = answers.failed_copies(found) < answers.failed_copies(self._earlier)
        if (is_mended or not self._earlier) and not answers.fault_in(found, {}):
            self._earlier = found
        fault = answers.fault_in(found, self._earlier)
        problem = fault or (_COPIES_NOTHING if answers.copies_nothing(found) else None)
        self._wrong_checks = self._wrong_checks + 1 if problem else 0
        if self._wrong_checks == 1:
            self._wrong_since = time.monotonic()
        if 0 < self._wrong_checks < _REPEATS:
            self._due_at = -math.inf
            problem = None
        if problem and not self.problem:
            logger.warning("this worker answers wrongly: %s", problem)
        for note in without:
            if note not in self._latest.without:
                logger.info("%s", note)
        drift = None if found is self._earlier else answers.distance(found, self._earlier)
        prompts_id = zlib.crc32(repr(self._prompts).encode())
        self._latest = AnswerCheck(prompts_id, found, problem, bool(fault), drift, without)
        self._checked_at = self._began_at
        self._is_weighed = False
        self._requests.metrics.answer_checks.inc(bool(found))

    async def evidence(self) -> str | None:
        """For an ejection, once for each check."""
        if self._is_weighed or not await self._weigh():
            return None
        return self._evidence

    async def has_evidence(self) -> bool:
        """While the worker is ejected. Its peers may since have got the same problem."""
        await self.evidence()
        return bool(self.problem and self._evidence)

    async def _weigh(self) -> bool:
        """Returns whether that is done."""
        if not (own := self._latest).problem:
            return False
        secs = time.monotonic() - self._wrong_since
        replies = await self._peers.ask_some(Message(answers_within_secs=secs), _PEERS_ASKED)
        told = (report.answer_check for report, _ in replies.values())
        peers = [peer for peer in told if peer and peer.is_comparable_to(own)]
        # Each checks anew for us. One that is full does not, so the wait has an end.
        is_stale = any((peer.age_secs or 0) > secs for peer in peers)
        if own is not self._latest or (is_stale and secs < _SOON_SECS):
            return False
        self._is_weighed = True
        self._evidence = self._evidence_against(own, peers)
        return True

    def _evidence_against(self, own: AnswerCheck, peers: list[AnswerCheck]) -> str | None:
        """A fault that every peer has too is none."""
        if not own.has_fault:
            is_evidence = answers.most_do_better(own.answers, [peer.answers for peer in peers])
            return f"{own.problem}, and most of its peers can" if is_evidence else None
        failed = answers.failed_copies(own.answers)
        well = [p for p in peers if not p.has_fault and answers.failed_copies(p.answers) <= failed]
        gaps = (answers.distance(own.answers, peer.answers) for peer in well)
        agreeing = sum(gap is not None and gap < answers.NOTABLE_DISTANCE for gap in gaps)
        if 2 * agreeing > len(peers):
            # It agrees with most of its peers, so it is the earlier answers that were off.
            self._earlier = {}
            self._due_at = -math.inf
            return None
        return own.problem if well or not peers else None
