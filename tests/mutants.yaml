# Small faults in the serving packages, each of which `make test` must catch. `make mutants` tries
# them. `right` stands exactly once in the source, and `wrong` takes its place.

engine-leaves-at-first-unavailable:
  right: "self._unavailable_replies >= _UNAVAILABLE_REPLIES or not self._reachable"
  wrong: "self._unavailable_replies >= 1"

long-prefill-counts-as-a-hang:
  right: "self._engine.elapsed(seconds, self._requests.longest_waiting_prompt)"
  wrong: "self._engine.elapsed(seconds)"

streams-of-a-hung-engine-stay-open:
  right: "if refusal and self._engine.streams_are_lost:"
  wrong: "if False:"

replaced-engine-goes-unnoticed:
  right: "return server.instance_id == known.engine.server.instance_id"
  wrong: "return True"

unusable-engine-ends-a-worker-that-has-served:
  right: "if not self._was_healthy:\n                    raise"
  wrong: "if True:\n                    raise"

discovery-silence-adds-up-across-answers:
  right: "else:\n                silent_secs = 0.0\n"
  wrong: "else:\n"

cordon-drops-the-instance-before-the-card:
  right: "await registration.leave_gently()"
  wrong: "await registration.remove_instance()"

last-worker-can-be-cordoned:
  right: "and not others.serving and not force"
  wrong: "and others.serving and not force"

more-than-half-are-ejected:
  right: "len(others.ejected) < len(others.serving):"
  wrong: "len(others.ejected) <= len(others.serving):"

ejection-pause-never-grows:
  right: "if is_relapse else FIRST_PAUSE_SECS"
  wrong: "if False else FIRST_PAUSE_SECS"

common-fault-ejects:
  right: "if not stands_out(own, await self._peers_tallies(now - faults[0].at)):"
  wrong: "if False:"

passing-ignores-taints:
  right: "if taints <= cards[peer].taints and (chosen"
  wrong: "if (chosen"

retries-have-no-budget:
  right: "return self._budget > 0"
  wrong: "return True"

one-tenant-blocks-another:
  right: "(request.routing.cache_salt, request"
  wrong: "(None, request"

long-prefill-counts-as-a-stall:
  right: "self.secs >= self._stall_secs + self._work_secs"
  wrong: "self.secs >= self._stall_secs"

one-lost-ping-restarts:
  right: "if self._lost_pings >= 2:"
  wrong: "if self._lost_pings >= 1:"

drain-ignores-unclaimed-handoffs:
  right: "return requests.is_idle and not at_risk"
  wrong: "return requests.is_idle"

drain-skips-its-grace:
  right: "config.drain_grace_secs / 2 if registration.has_instance else 0"
  wrong: "0"

tie-goes-to-the-higher-id:
  right: "(min(conflicts) < self.worker_id or"
  wrong: "(min(conflicts) > self.worker_id or"

takeover-does-not-wait:
  right: "self._secs_in_state < wait:"
  wrong: "self._secs_in_state < 0:"

block-sizes-may-differ:
  right: "if ours.block_size != peer.block_size:"
  wrong: "if False:"

absence-notices-never-expire:
  right: "if heard[1] > oldest}"
  wrong: "if heard[1] > oldest - 1e9}"

stale-handoff-is-released:
  right: "held_secs * RELEASE_WITHIN"
  wrong: "held_secs / RELEASE_WITHIN"

session-is-released-twice:
  right: "was_used = key in self._used_sessions and not is_release"
  wrong: "was_used = False"

cancel-cuts-a-transfer:
  right: "if self.phase is Phase.WAITING and self.handoff:"
  wrong: "if False:"

repeated-id-aborts-another-request:
  right: "if wanted in self._unended or wanted in self._aborts:"
  wrong: "if wanted in self._aborts:"

slow-client-gets-no-backpressure:
  right: "self._call.pause()\n"
  wrong: "pass\n"

max-tokens-passes-the-window:
  right: "stopping.max_tokens = min(room, conditions.max_tokens)"
  wrong: "stopping.max_tokens = conditions.max_tokens"

cut-answer-is-a-success:
  right: "if not self._open:\n            return self.end(\"length\")"
  wrong: "if not self._open or code == \"OK\":\n            return self.end(\"length\")"

lost-kv-batch-clears-nothing:
  right: "[loss, batch] if self.is_ahead(batch) else [batch]"
  wrong: "[batch]"

shed-call-is-not-sent-again:
  right: "is_behind = code == REFUSED or (code, details) == _SHED"
  wrong: "is_behind = code == REFUSED"

stale-load-stays:
  right: "if age > STALE_SECS:"
  wrong: "if age < 0:"

anyone-may-drain:
  right: "case \"POST\", \"/drain\" if request.from_loopback:"
  wrong: "case \"POST\", \"/drain\" if request.peer:"

every-stalled-client-is-cut:
  right: "key=self._stalled_for.__getitem__, reverse=True)[:count]"
  wrong: "key=self._stalled_for.__getitem__)"

restart-lifts-a-cordon:
  right: "KEPT_VARIABLES = (CORDON_VARIABLE, "
  wrong: "KEPT_VARIABLES = ("

rollout-is-held-back-again:
  right: "if self._usable_since is None:\n            if worker"
  wrong: "if self._usable_since is None or worker.awaited():\n            if worker"
