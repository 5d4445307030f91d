"""A prefill and a decode engine together. No session is used twice, and none is made up."""

import json
from dataclasses import dataclass
from typing import Any

from sidecar.common import REPLY_SECS, SidecarError
from sidecar.openengine.v1 import generation_pb2 as pb
from sidecar.tools import CheckWarning, expect
from sidecar.tools.doctor.client import (
    EngineCall,
    EngineClient,
    dynamo_request,
    new_id,
    new_prompt,
)
from sidecar.worker.translate.dynamo_request import DynamoRequest, PrefillResult
from sidecar.worker.translate.handoff import (
    plan_decode,
    plan_prefill,
    plan_release,
    read_handoff,
)
from sidecar.worker.translate.plan import Handoff

_NO_RELEASES = "start the decode sidecars with --release-handoffs false, and report it"


@dataclass
class Pair:
    prefill: EngineClient
    decode: EngineClient
    timeout_secs: float

    def cancel_calls(self) -> None:
        self.prefill.cancel_calls()
        self.decode.cancel_calls()

    async def hand_off(self, request: DynamoRequest) -> tuple[Handoff, EngineCall]:
        plan_prefill(plan := self.prefill.plan(request, is_prefill=True), self.prefill.settings)
        (chunk,) = await (call := self.prefill.send(plan)).chunks()
        expect("disaggregated_params" in chunk, "the prefill ended without a handoff")
        travelled = json.loads(json.dumps(chunk["disaggregated_params"]))
        return read_handoff(PrefillResult(travelled), self.timeout_secs), call

    def claim(self, request: DynamoRequest, received: Handoff, **sampling: Any) -> EngineCall:
        plan_decode(plan := self.decode.plan(request), received)
        plan.message.sampling.MergeFrom(pb.SamplingParams(**sampling))
        return self.decode.send(plan)

    async def release(self, request: DynamoRequest, received: Handoff) -> None:
        plan = plan_release(request, new_id(), self.decode.settings, received)
        call = await self.decode.send(plan).ended()
        expect(call.tokens, f"the release gave no token: {call.failure}", _NO_RELEASES)


async def agreement(pair: Pair) -> str:
    prefill = pair.prefill.settings
    decode = pair.decode.settings
    expect(
        prefill.engine.model_name == decode.engine.model_name,
        f"they serve '{prefill.engine.model_name}' and '{decode.engine.model_name}'",
        "start both with the same model and --served_model_name",
    )
    expect(
        prefill.engine.server.instance_id != decode.engine.server.instance_id,
        "both addresses lead to one engine",
        "give --decode-endpoint the other engine's address",
    )
    if decode.context_length < prefill.context_length:
        raise CheckWarning(
            f"decode's context length is {decode.context_length} and prefill's "
            f"{prefill.context_length}, so a prompt in between holds its blocks until the timeout",
            "give both the same --max_seq_len",
        )
    if decode.engine.has_structural_tags != prefill.engine.has_structural_tags:
        raise CheckWarning(
            "only one engine has structural tags, so forced tool calls fail, and the model cannot "
            "think before a constrained answer",
            "give both guided_decoding_backend: xgrammar",
        )
    return "the same model, and decode's context is long enough"


async def constraints(pair: Pair) -> str | None:
    """Only whole requests are sent, which a broken constraint fails alone."""
    engines = pair.prefill, pair.decode
    if not all(engine.info.model.generation.guided_decoding.supported for engine in engines):
        return None
    broken = {"guided_decoding": {"regex": "(a"}}
    remedy = (
        "use this sidecar on decode, which tries each constraint first; behind the Rust sidecar, "
        "a request can end the decode engine"
    )
    if not (await pair.prefill.ask(max_tokens=1, sampling_options=broken).ended()).failure:
        raise CheckWarning("prefill lets a broken constraint through, as under speculation", remedy)
    if len(versions := {engine.info.server.engine_version for engine in engines}) > 1:
        named = " and ".join(sorted(versions))
        raise CheckWarning(f"the versions {named} may not compile the same constraints", remedy)
    return "prefill refuses a broken constraint, and decode has the same version"


async def handoff(pair: Pair) -> str:
    request = dynamo_request(new_prompt(pair.prefill.block_size * 2), 6)
    received, prefilled = await pair.hand_off(request)
    decoded = await pair.claim(request, received).ended()
    if failure := decoded.failure:
        raise SidecarError(failure, "check that the engines reach each other, and read their logs")
    await decoded.chunks()
    expect(len(decoded.tokens) == 6, f"decode gave {len(decoded.tokens)} tokens, of 6")
    expect(decoded.tokens[:1] == prefilled.tokens, "decode did not repeat the prefill's token")
    return f"decode went on from the prefill's token after {decoded.first_event_ms:.0f} ms"


async def release(pair: Pair) -> str:
    request = dynamo_request(new_prompt(pair.prefill.block_size * 4))
    before = await pair.prefill.idle_blocks()
    received, _ = await pair.hand_off(request)
    holding = await pair.prefill.idle_blocks()
    await pair.release(request, received)
    held = 0 if before is None or holding is None else holding - before
    freed = await pair.prefill.frees_blocks(down_to=holding - 1) if holding and held > 0 else None
    if freed is None:
        raise CheckWarning(
            "the transfer was made, but the prefill's load does not show whether blocks were freed",
            "try an idle prefill with --openengine-enable-load-metrics",
        )
    expect(freed, "the prefill still holds the blocks", f"if it was idle, {_NO_RELEASES}")
    return f"a one-token request freed the {held} held blocks"


async def claim_after_refusal(pair: Pair) -> str:
    received, _ = await pair.hand_off(request := dynamo_request())
    refused = await pair.claim(request, received, top_k=-1).ended()
    if refused.code != "INVALID_ARGUMENT":
        raise CheckWarning(
            f"top_k -1 gave {refused.code}, so no refusal could be tried", "none needed"
        )
    await pair.release(request, received)
    return "a session that decode has refused can still be released"


async def handoff_after_cancel(pair: Pair) -> str:
    """A client that leaves does this, and so does every stop string."""
    request = dynamo_request(max_tokens=pair.decode.long_answer)
    received, _ = await pair.hand_off(request)
    running = await pair.claim(request, received).running()
    running.cancel()
    await pair.decode.control.abort(running.plan.request_id, REPLY_SECS)
    received, _ = await pair.hand_off(request := dynamo_request())
    call = await pair.claim(request, received).ended()
    expect(
        not call.failure,
        f"the transfer after a cancelled request failed: {call.failure}",
        "TensorRT-LLM 1.4.0rc1 has this known issue; restart both engines, and upgrade them",
    )
    return "a transfer works right after a decode leg was cancelled"


async def first_logprob(pair: Pair) -> str:
    request = dynamo_request(output_options={"logprobs": 1})
    received, _ = await pair.hand_off(request)
    call = await pair.claim(request, received).ended()
    if (failure := call.failure) and failure.before_transfer:
        await pair.release(request, received)
    await call.chunks()
    return "the first token's logprob travels with the handoff"


async def subagent_affinity(pair: Pair) -> str | None:
    prefill = pair.prefill
    if not prefill.info.has_subagent_affinity:
        return None
    if not prefill.config.subagent_key:
        raise CheckWarning(
            "the prefill engine offers it, but no key was given",
            "pass --subagent-affinity-auth-key-file, here and to the prefill sidecar",
        )
    prompt = new_prompt(prefill.block_size * 2 + 1)
    parent = new_id()
    for agent in ({"session_id": parent}, {"session_id": new_id(), "parent_session_id": parent}):
        request = dynamo_request(prompt, agent_context=agent)
        received, call = await pair.hand_off(request)
        await pair.release(request, received)
    if not call.usage.cached_prompt_tokens:
        raise CheckWarning(
            "a sub-agent does not find its parent's cache",
            "set kv_cache_config.enable_block_reuse on the prefill engine",
        )
    return "the signature is accepted, and a sub-agent finds its parent's cache"


CHECKS = (agreement, constraints, handoff, release, subagent_affinity)
CONFORMANCE_CHECKS = (claim_after_refusal, first_logprob, handoff_after_cancel)
