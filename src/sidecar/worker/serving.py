"""A sidecar that serves requests: its parts, and what it says of itself."""

import asyncio
import logging
import math
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any

from sidecar.common import POLL_SECS, REMINDER_SECS, Role, printable, worker_name
from sidecar.common.tasks import every, run_together
from sidecar.dynamo_io.connections import StalledAnswers
from sidecar.dynamo_io.errors import LeaseLost
from sidecar.dynamo_io.offers import runtime_version
from sidecar.dynamo_io.runtime import Endpoint, FirstTokenSource
from sidecar.openengine import PING_TIMEOUT_SECS
from sidecar.openengine.control import Control
from sidecar.openengine.pool import Pool
from sidecar.worker.config import SETTINGS, Config
from sidecar.worker.config.model_length import length_in
from sidecar.worker.engine_settings import (
    EngineSettings,
    config_warnings,
    log_settings,
    unmet_settings,
)
from sidecar.worker.health.answer_monitor import AnswerMonitor
from sidecar.worker.health.answers import own_prompts
from sidecar.worker.health.cordon import Cordon
from sidecar.worker.health.discovery_monitor import DiscoveryMonitor
from sidecar.worker.health.ejection import Ejection
from sidecar.worker.health.engine_monitor import EngineMonitor
from sidecar.worker.health.last_decode import LastDecode
from sidecar.worker.health.runtime_monitor import NatsMonitor, cut_stalled_clients
from sidecar.worker.health.shutdown import Shutdown, Step, drain
from sidecar.worker.health.states import Check, State
from sidecar.worker.kv_events.collector import Collector
from sidecar.worker.membership.absences import Absences
from sidecar.worker.membership.card import wait_for_topology
from sidecar.worker.membership.lost_nodes import LOOK_SECS, LostNodes
from sidecar.worker.membership.peers import ListedWorkers, OtherLeg, Peers
from sidecar.worker.membership.proposal import Offer, adoption_warnings
from sidecar.worker.membership.registration import Registration
from sidecar.worker.membership.report import (
    VERSION,
    Extras,
    Message,
    Reply,
    Report,
    answer_locally,
    new_report,
)
from sidecar.worker.membership.suspects import Suspects
from sidecar.worker.metrics import Activity, Metrics
from sidecar.worker.model import prepare_model
from sidecar.worker.model.defaults import find_defaults
from sidecar.worker.model.sources import ModelUnusable, read_json
from sidecar.worker.requests.engine_checks import usable_sampling
from sidecar.worker.requests.handler import AggregatedRole, Handler
from sidecar.worker.requests.legs import DecodeRole, PrefillRole
from sidecar.worker.requests.open_requests import OpenRequests
from sidecar.worker.requests.passing import Passing
from sidecar.worker.requests.quarantine import Quarantine
from sidecar.worker.requests.recovery import Recovery
from sidecar.worker.requests.tracing import NoTracing, Tracer
from sidecar.worker.telemetry import Reporters
from sidecar.worker.translate.dynamo_request import HEALTH_CHECK_REQUEST

logger = logging.getLogger(__name__)

# Of the calls that end between two samples of the forward passes.
_KEPT_CALLS = 16384
# A timer that is this late shows that the process was paused.
_PAUSE_SECS = 1


def initial_status(config: Config, worker_id: int | None = None) -> dict[str, Any]:
    """Every key of a worker's /status, as it is before Dynamo's runtime has opened."""
    settings = {
        name: {"value": getattr(config, name), "source": config.sources[name]}
        for name in SETTINGS
        if name != "health_check_payload"  # it holds a prompt
    }
    return {
        "version": VERSION,
        "dynamo_version": runtime_version(),
        # Many JSON readers round the number. Dynamo's metrics have it in hexadecimal.
        "worker_id": worker_id,
        "worker_id_hex": worker_id and worker_name(worker_id),
        "worker_id_decimal": worker_id and str(worker_id),
        "model_context_length": None,
        "template_features": [],
        "warnings": list(config_warnings(config)),
        "engine": None,
        "settings": settings,
        "open_requests": 0,
        "open_engine_calls": 0,
        "tasks": len(asyncio.all_tasks()),
    }


def _open_pool(config: Config) -> Pool:
    return Pool.to(
        config.grpc_endpoint,
        config.grpc_transport,
        config.grpc_connections,
        config.grpc_connect_attempt_timeout_secs,
        # A frozen engine answers no ping either.
        max(PING_TIMEOUT_SECS, config.engine_freeze_timeout_secs),
        pace_reads=config.pace_reads,
    )


class Worker:
    """Owns the connections to the engine and all that uses them. It runs on the event loop."""

    def __init__(
        self,
        config: Config,
        endpoint: Endpoint,
        sidecars: Endpoint,
        first_tokens: FirstTokenSource | None,
        metrics: Metrics,
        shutdown: Shutdown,
        kept: dict[str, str],
    ):
        self._config = config
        self._endpoint = endpoint
        self._health = health = shutdown.health
        self._shutdown = shutdown
        # Once its files have been read.
        self._offer: Offer | None = None
        self._lasting_warnings = list(config_warnings(config))
        self._warned_at = dict.fromkeys(self._lasting_warnings, time.monotonic())

        control = Control(config.grpc_endpoint, config.grpc_connect_attempt_timeout_secs)
        self._collector = kv = Collector(endpoint, control, metrics, config.memory_limit_mib)
        kept_calls = _KEPT_CALLS if config.publishes_forward_passes else 0
        self.requests = requests = OpenRequests(
            _open_pool(config), control, metrics, kv, kept_calls
        )
        is_leg = config.disaggregation_mode is not Role.AGGREGATED
        self._other_leg = OtherLeg(sidecars, config) if is_leg else None
        self._activity = Activity(metrics, lambda: requests.tokens_seen)
        self._reporters = Reporters(config, endpoint, requests)

        role = self._role()
        self._engine_monitor = engine = EngineMonitor(config, health, requests, role.checks)
        registration = Registration(config, endpoint, self._serve, self._use_engine, kept)
        self._registration = registration
        listed = ListedWorkers(endpoint)
        peers = Peers(
            listed,
            self._other_leg,
            sidecars,
            lambda: registration.own_card,
            lambda: absences.names(),
        )
        absences: Absences = Absences(
            registration, listed, sidecars, lambda: health.state.value, self._report, peers.answers
        )
        self._absences = absences
        self._cordon = Cordon(health, registration, absences, kept, at_start=config.start_cordoned)

        self._suspects = Suspects(sidecars, endpoint, kept)
        quarantine = Quarantine(self._suspects, requests, role.checks, config.block_secs)
        passing = Passing(peers, self._suspects)
        recovery = Recovery(endpoint.worker_id, requests, role.checks, passing, quarantine)
        tracer = self._open_tracer()
        self._recovery = recovery
        self._handler = Handler(role, recovery, first_tokens, tracer)
        name = worker_name(endpoint.worker_id)
        self._answers = AnswerMonitor(health, engine, requests, role.checks, recovery.counts, peers)
        parts = requests, role.checks, self._answers, recovery, peers, absences
        self._ejection = Ejection(name, health, engine, *parts)

        self._last_decode = LastDecode(config.disaggregation_mode, health, peers, requests)
        self._lost_nodes = LostNodes(sidecars)

        self._add_gauges(metrics)
        self.drain = partial(drain, config, registration, requests, self._last_decode, shutdown)
        self.closers: dict[str, Step] = {
            "telling the peers": absences.tell_news,
            "stopping the reporters": self._reporters.stop,
            "closing the KV event relay": kv.close,
            "closing Dynamo's runtime": self._close_runtime,
            **({"sending the last spans": tracer.close} if tracer else {}),
        }

    def _role(self) -> AggregatedRole:
        if not self._other_leg:
            return AggregatedRole(self.requests)
        if self._other_leg.role is Role.DECODE:
            return PrefillRole(self.requests, self._other_leg)
        return DecodeRole(self.requests)

    def _open_tracer(self) -> Tracer | None:
        try:
            return Tracer(self._config.disaggregation_mode) if self._config.exports_spans else None
        except NoTracing as error:
            warning = f"traces have only Dynamo's spans, and none of ours; {error}"
            self._lasting_warnings.append(warning)
            return None

    def _add_gauges(self, metrics: Metrics) -> None:
        """A scrape calls these on another thread, so none walks what the event loop changes."""
        for state in State:
            gauge = metrics.state.labels(state.value)
            gauge.set_function(partial(lambda own: own is self._health.state, state))
        metrics.card_conflict.set_function(lambda: self._registration.in_conflict)
        metrics.open_requests.set_function(lambda: len(self.requests.with_clients))
        metrics.blocked.set_function(lambda: len(self._suspects.blocks))
        metrics.wrong_answers.set_function(lambda: bool(self._answers.problem))
        metrics.pool_calls.set_function(lambda: sum(self.requests.pool.loads))
        metrics.pool_busiest.set_function(lambda: max(self.requests.pool.loads))

    async def run(self) -> None:
        await run_together(
            self._keep_sampling(),
            self._activity.run(),
            self._suspects.run(),
            self._ejection.keep_history(),
            every(POLL_SECS, partial(cut_stalled_clients, self._handler, StalledAnswers())),
            every(POLL_SECS, self._absences.keep_up),
            answer_locally(self._endpoint.worker_id, self.answer),
            self._start_monitors(),
        )

    async def _start_monitors(self) -> None:
        health = self._health
        until_shutdown = self._shutdown.until_requested
        restart = self._shutdown.request_restart
        if not (offer := await until_shutdown(self._prepare())):
            return
        engine = self._engine_monitor
        discovery = DiscoveryMonitor(health, engine, self._registration, offer, restart)
        # The engine is watched during the drain too, so that one that dies then is noticed.
        model_length = length_in(read_json(offer.model.folder / "config.json"))
        watches = [engine.run(model_length), until_shutdown(discovery.run())]
        if self._config.request_plane == "nats":
            pings = self._endpoint.sibling("sidecar_ping")
            watches.append(until_shutdown(NatsMonitor(pings, health, self._handler, restart).run()))
        if period_secs := self._config.answer_check_secs:
            vocabulary = offer.model.vocabulary
            prompts = own_prompts(vocabulary.size, vocabulary.bos_id)
            watches.append(until_shutdown(self._answers.run(prompts, period_secs)))
        if self._config.ejection:
            watches.append(until_shutdown(self._ejection.run()))
        if self._other_leg:
            watches.append(self._other_leg.watch(lambda: health.state is State.SERVING))
        if self._config.disaggregation_mode is Role.PREFILL:
            watches.append(every(POLL_SECS, self._last_decode.keep_up))
        if self._config.discovery_backend == "kubernetes":
            watches.append(until_shutdown(every(LOOK_SECS, self._lost_nodes.look)))
        await run_together(*watches)

    async def _prepare(self) -> Offer:
        config = self._config
        self._health.report(Check.START_UP, f"reading the files of the model {config.model_path}")
        model = await prepare_model(config)
        self._health.report(Check.START_UP, "finding the model's parsers")
        defaults = await find_defaults(config, model)
        self._health.report(Check.START_UP, f"reading the topology in {config.topology_folder}")
        topology = await wait_for_topology(config)
        offer = Offer(model, defaults, topology)
        if defaults.refuses_tools:
            # Now, while the engine loads. An error returns later, if our peers need the mark.
            with suppress(ModelUnusable):
                await offer.marked(config)
        self._health.report(Check.START_UP, None)
        self._offer = offer
        return offer

    async def _use_engine(self, settings: EngineSettings, model_name: str) -> None:
        await self._suspects.catch_up(model_name)
        known = self.requests.settings
        is_same = known and known.engine.is_same_engine(settings.engine)
        chosen = attrgetter("config", "card_block_size", "tools_mark", "notation")
        if is_same and chosen(known) == chosen(settings):
            return
        assert self._offer
        wanted = self._offer.defaults.sampling if settings.config.model_sampling else {}
        sampling = await usable_sampling(self.requests.pool, settings, wanted)
        settings = replace(settings, vocabulary=self._offer.model.vocabulary, sampling=sampling)
        log_settings(settings)
        await self._collector.collect(settings.kv_feed, settings.engine.server.instance_id)
        await self._reporters.start(settings)
        self.requests.settings = settings
        self.requests.last_handoff_at = -math.inf

    async def _serve(self, model_name: str) -> None:
        config = self._config
        canary = None
        # With a payload, Dynamo's /live would follow the endpoint even when the canary is off.
        if config.canary_enabled:
            canary = {
                **(config.health_check_payload or HEALTH_CHECK_REQUEST),
                "_HEALTH_CHECK": True,
            }
        logger.info("serving '%s' as %s", model_name, config.endpoint_path)
        with suppress(LeaseLost):  # `Registration.verify` reports it
            await self._endpoint.serve(self._handler.generate, health_check_payload=canary)

    async def _close_runtime(self) -> None:
        self._endpoint.runtime.shutdown()
        if serving := self._registration.serving:
            await asyncio.wait([serving])

    async def _keep_sampling(self) -> None:
        while True:
            due = time.monotonic() + POLL_SECS
            if self.requests.awake_until == math.inf:
                self.requests.awake_until = due + _PAUSE_SECS
            await asyncio.sleep(POLL_SECS)
            self.requests.metrics.loop_lag.observe(max(0.0, (now := time.monotonic()) - due))
            if now < due + _PAUSE_SECS:
                self.requests.awake_until = now + POLL_SECS + _PAUSE_SECS
            self.requests.sample_waits(self._config.slow_request_secs)
            # Each is logged when it appears, unless it has only been away for a moment.
            for warning in self._warnings():
                if now > self._warned_at.get(warning, -math.inf) + REMINDER_SECS:
                    logger.warning("%s", warning, extra={"always": True})
                self._warned_at[warning] = now

    def _warnings(self) -> list[str]:
        config = self._config
        warnings = [*self._lasting_warnings, *self._registration.warnings]
        warnings += [*self.requests.budget.warnings, *self._lost_nodes.warnings]
        warnings += self._other_leg.warnings() if self._other_leg else ()
        is_confined = config.topology_enabled and config.kv_transfer_enforcement == "required"
        taints = self._registration.taints
        if not self._handler.is_kv_routed and (taints or (is_confined and self._other_leg)):
            warnings.append(
                "requests come from a router that ignores this worker's "
                f"{'taints' if taints else 'required topology'}; start the frontends with "
                "--router-mode kv"
            )
        warnings += (
            (*offer.model.warnings, *offer.defaults.warnings) if (offer := self._offer) else ()
        )
        config = self.requests.settings.config if self.requests.settings else config
        warnings += adoption_warnings(config)
        if settings := self._engine_monitor.settings or self.requests.settings:
            warnings += unmet_settings(config, settings.engine)
        return warnings

    async def answer(self, message: Message) -> Reply:
        refusal = None
        if message.cordon:
            refusal = await self._cordon.cordon(force=message.force)
        elif message.cordon is not None:
            refusal = await self._cordon.uncordon()
        if has_unblocked := self._suspects.unblock(message.unblock):
            logger.info("an operator has lifted the block %s", message.unblock)
            await self._suspects.tell()
        if message.accusation:
            self._ejection.accusation = printable(message.accusation, 1500)
        if message.other_leg_leaves:
            self._last_decode.hear()
        if message.retry_has_failed:
            self._recovery.spend()
        if message.answers_within_secs is not None:
            self._answers.check_unless_within(message.answers_within_secs)
        report = self._report()
        if message.notice:
            self._absences.hear(message.notice, report)
        suspicions = self._suspects.hear(message.suspicions) if message.suspicions else None
        tally = None if message.tally_secs is None else self._ejection.tally(message.tally_secs)
        found = self.requests.find(message.request_id) if message.request_id else []
        return report, Extras(
            refusal, self._absences.notices, suspicions, tally, has_unblocked, found
        )

    def awaited(self) -> str | None:
        """What a frontend still lacks to use this worker, beyond what its state says."""
        if not self._registration.listed:
            return "discovery to list this worker"
        other = self._other_leg
        return f"a {other.role.value} worker" if other and not other.cards else None

    def _report(self) -> Report:
        status = self.status()
        settings = self.requests.settings
        feed = settings.kv_feed if settings else None
        engine = self._engine_monitor.settings or settings
        return new_report(
            self._config,
            self._health.state.value,
            self._health.reason,
            ranks_for_relays=settings.ranks - len(feed.sources) if settings and feed else 0,
            engine_version=status["engine"] and status["engine"]["version"],
            context_length=status["settings"]["context_length"]["value"],
            open_requests=status["open_requests"],
            card_conflict=self._registration.in_conflict,
            warnings=status["warnings"],
            blocked_requests=self._suspects.shown_blocks(),
            engine_settings=engine.summary if engine else {},
            kv_cache_tokens=engine and engine.kv_cache_tokens,
            answer_check=self._answers.report if self._config.answer_check_secs else None,
            **self._activity.of_requests(),
            **self._activity.of_kv_events(),
        )

    def status(self) -> dict[str, Any]:
        config = self.requests.settings.config if self.requests.settings else self._config
        status = initial_status(config, self._endpoint.worker_id)
        shown = status["settings"]
        if model := self._offer and self._offer.model:
            preview = self._registration.preview or model.card
            status["model_context_length"] = preview.get("architectural_max_context_length")
            status["template_features"] = model.template.features if model.template else []
            if model.endpoint_types != config.endpoint_types:
                shown["endpoint_types"] = {"value": model.endpoint_types, "source": "model"}
        if settings := self._engine_monitor.settings or self.requests.settings:
            server = settings.engine.server
            status["engine"] = {
                "name": printable(server.engine_name),
                "version": printable(server.engine_version),
                "instance_id": printable(server.instance_id),
                "model": printable(settings.engine.model_name),
            }
            if config.context_length is None:
                shown["context_length"] = {"value": settings.context_length, "source": "engine"}
        return status | {
            "warnings": self._warnings(),
            "open_requests": len(self.requests.with_clients),
            "open_engine_calls": len(self.requests.calls),
        }
