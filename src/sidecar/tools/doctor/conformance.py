"""Engine behaviour that the sidecar relies on, and that we know only from TensorRT-LLM's source.

To add a check, write a function here and list it in CHECKS. It returns what it saw, or
None if it does not apply to this engine. It fails through `expect`, or raises CheckWarning.
"""

import asyncio
from contextlib import suppress
from dataclasses import replace
from typing import Any

from sidecar.common import POLL_SECS, REPLY_SECS
from sidecar.openengine import PING_INTERVAL_SECS, PING_TIMEOUT_SECS
from sidecar.openengine.http2 import Http2Connection
from sidecar.openengine.pool import Pool
from sidecar.openengine.v1 import generation_pb2 as pb
from sidecar.openengine.v1 import lifecycle_pb2
from sidecar.tools import CheckWarning, expect
from sidecar.tools.doctor.client import (
    EngineCall,
    EngineClient,
    dynamo_request,
    new_id,
    new_prompt,
)
from sidecar.worker.constraints import formats
from sidecar.worker.constraints.constraint import Constraint
from sidecar.worker.constraints.thinking import Block, Thinking
from sidecar.worker.model.reasoning_parsers import PARSERS
from sidecar.worker.requests.engine_checks import ask_engine
from sidecar.worker.translate.dynamo_request import HEALTH_CHECK_REQUEST
from sidecar.worker.translate.errors import ErrorKind
from sidecar.worker.translate.plan import LEAST_REPETITION_PENALTY, LEAST_TEMPERATURE, RANK_KEY

_STOP = pb.FINISH_REASON_STOP
_LENGTH = pb.FINISH_REASON_LENGTH
# A gRPC server forgives two pings that come too soon after the one before.
_PINGS = 4
_BURST = 1500
_TOOL = {"properties": {"a": {"type": "string"}, "b": {"type": "integer"}}, "required": ["a"]}
_SCORING: dict[str, Any] = {
    "output_options": {"prompt_logprobs": 1},
    "extra_args": {"nvext": {"extra_fields": ["prompt_logprobs"]}},
}


def _expect_refusal(call: EngineCall, what: str) -> None:
    failure = call.failure
    is_400 = failure and failure.kind is ErrorKind.REJECTED
    expect(is_400, f"{what} would not give the client a 400, but: {failure or 'an answer'}")


async def event_order(engine: EngineClient) -> str:
    call = await engine.ask(new_prompt(9), 5).served()
    kinds = [event.WhichOneof("event") for event in call.events]
    expect(set(kinds[:-1]) == {"token"} and kinds[-1] == "finished", f"the events are {kinds}")
    counts = call.usage.prompt_tokens, call.usage.completion_tokens
    expect(counts == (9, 5), f"usage counts {counts} tokens, not (9, 5)")
    return "tokens, then a finish of its own with the usage"


async def stop_tokens(engine: EngineClient) -> str:
    # A prompt below one block is computed alike each time, so its greedy token repeats.
    prompt = new_prompt(8)
    (stop,) = (await engine.ask(prompt, 1).served()).tokens

    async def ending(max_tokens: int, ignore_eos: bool = False) -> Any:
        rules = {"stop_token_ids": [stop], "ignore_eos": ignore_eos}
        call = await engine.ask(prompt, max_tokens, stop_conditions=rules).served()
        if call.tokens[:1] not in ([], [stop]) or call.finish.stop_match.HasField("eos_token_id"):
            raise CheckWarning("the test's first token changed, or is EOS", "run this again")
        return len(call.tokens), call.finish.reason

    expect(await ending(4) == (1, _STOP), "a stop token does not stop, or is not sent")
    expect(await ending(4, ignore_eos=True) == (4, _LENGTH), "ignore_eos leaves stop tokens on")
    expect(await ending(1) == (1, _LENGTH), "length does not beat a stop token")
    return "sent before the finish, off with ignore_eos, and beaten by length"


async def stop_strings(engine: EngineClient) -> str:
    call = await engine.ask(max_tokens=16, stop_conditions={"stop": [new_id()]}).served()
    events = [event.token for event in call.events if event.HasField("token")]
    expect(any(event.text for event in events), "the engine sends no text with its tokens")
    # A flush at the very end would be harmless.
    expect(all(event.tokens for event in events[:-1]), "text comes apart from its tokens")
    return "tokens come with their text, which the sidecar needs for a tiktoken model"


async def sampling(engine: EngineClient) -> str:
    options = {"temperature": 1.0, "top_k": -1, "top_p": 0.9, "min_p": 0.01, "seed": -1, "n": 2}
    await (call := engine.ask(sampling_options=options)).chunks()
    expect(len(call.tokens) == 8, f"two choices of 4 tokens gave {len(call.tokens)}")
    return "top_k 0 and a large seed pass, and two choices finish one by one"


async def least_numbers(engine: EngineClient) -> str:
    """The engine divides by both, and an overflow would end it."""
    least = {"temperature": LEAST_TEMPERATURE, "repetition_penalty": LEAST_REPETITION_PENALTY}
    if (call := await engine.ask(sampling_options=least).ended()).failure:
        # Speculative decoding takes no penalty.
        expect(call.failure.kind is ErrorKind.REJECTED, f"the least numbers gave: {call.failure}")
        await engine.ask(sampling_options={"temperature": LEAST_TEMPERATURE}).served()
    if not engine.info.batch_size:
        cause = "the engine reports no batch size, so a request with a large n can block its queue"
        raise CheckWarning(cause, "pass it --max_batch_size, or limit n at your gateway")
    return "the least temperature and repetition_penalty that the sidecar lets through are served"


async def prompt_logprobs(engine: EngineClient) -> str | None:
    if not engine.info.model.generation.prompt_logprobs.supported:
        return None
    prompt = new_prompt(engine.block_size * 2 + 1)
    await engine.ask(prompt, 1, routing={"dp_rank": 0}).served()
    for _ in range(2):
        call = engine.ask(prompt, routing={"dp_rank": 0}, **_SCORING)
        last = (await call.chunks())[-1]
        count = len(last["engine_data"]["prompt_logprobs"])
        expect(count == len(prompt), f"a prompt of {len(prompt)} tokens has {count} entries")
        expect(not call.usage.cached_prompt_tokens, "a new cache salt does not prevent reuse")
    return "one entry for each prompt token, also of a prompt that is in the cache"


async def guided_decoding(engine: EngineClient) -> str | None:
    if not engine.info.model.generation.guided_decoding.supported:
        return None
    for guide in ({"json": {"type": "object"}}, {"choice": ["a.b", "c d"]}):
        options = {"temperature": 0.0, "guided_decoding": guide}
        await engine.ask(sampling_options=options, stop_conditions={"ignore_eos": False}).served()
    broken = await engine.ask(sampling_options={"guided_decoding": {"regex": "(a"}}).ended()
    if not broken.failure:
        raise CheckWarning(
            "a constraint that does not compile is served as if there were none",
            "TensorRT-LLM may do that with speculative decoding; see the engine's log",
        )
    _expect_refusal(broken, "a regex that does not compile")
    return "a JSON schema and a choice are accepted, and a broken regex gets a 400"


async def structural_tags(engine: EngineClient) -> str | None:
    if not engine.info.has_structural_tags:
        return None
    bare = Constraint("json", {"type": "object"}), Constraint("choice", ["a", "b"])
    thoughts = [Thinking(PARSERS["qwen3"], block) for block in (Block.IS_OPEN, Block.MAY_OPEN)]
    tags = [constraint.after(thinking) for constraint in bare for thinking in thoughts]
    for style in ("json", "qwen_xml", "deepseek_xml", "glm_xml"):
        arguments = formats.json_value(_TOOL) | {"style": style}
        tags.append(Constraint.of_format(formats.tag("<call>", arguments, "</call>")).repaired())
    for tag in filter(None, tags):
        options = {"temperature": 0.0, "guided_decoding": {"structural_tag": tag.value}}
        await engine.ask(sampling_options=options, stop_conditions={"ignore_eos": False}).served()
    return "constraints that start with a thinking block are accepted, and those for tool calls"


async def prefix_cache(engine: EngineClient) -> str:
    prompt = new_prompt(engine.block_size * 2 + 1)

    async def cached(salt: str) -> int:
        call = await engine.ask(prompt, 1, routing={"dp_rank": 0, "cache_salt": salt}).served()
        expect(call.usage.HasField("cached_prompt_tokens"), "usage has no cached_prompt_tokens")
        return call.usage.cached_prompt_tokens

    await cached(salt := new_id())
    again = await cached(salt)
    other = await cached(new_id())
    expect(not other, f"{other} tokens were shared between two cache salts")
    if not again:
        raise CheckWarning(
            "a repeated prompt finds nothing", "set kv_cache_config.enable_block_reuse"
        )
    return f"a repeated prompt finds {again} tokens, and another salt none"


async def bad_prompts(engine: EngineClient) -> str:
    limit = engine.info.model.max_context_length
    step = engine.info.server.capacity
    prompts = {"an unknown token id": [2**31 - 1]}
    if limit:
        prompts["a prompt that fills the context"] = new_prompt(limit)
    if 0 < step.max_batched_tokens < limit - 2:
        prompts["a prompt above max_num_tokens"] = new_prompt(step.max_batched_tokens + 1)
    for what, prompt in prompts.items():
        plan = engine.plan(dynamo_request(max_tokens=1))
        plan.set_prompt(prompt)
        call = await engine.send(plan).ended()
        # With chunked prefill, the last kind is fine.
        if call.failure or "max_num_tokens" not in what:
            _expect_refusal(call, what)
    await engine.ask().served()
    if len(prompts) == 3 and call.failure:
        raise CheckWarning(
            f"prompts above {step.max_batched_tokens} tokens get a 400, in a context of {limit}",
            "set enable_chunked_prefill: true, or raise max_num_tokens",
        )
    return "the error table knows the engine's words for them, and the engine lives on"


async def private_media(engine: EngineClient) -> str | None:
    if "image" not in (engine.info.modalities or ()):
        return None
    plan = engine.plan(dynamo_request(max_tokens=1))
    # The port that discards, on the engine's own host.
    plan.message.media.add(modality=pb.MODALITY_IMAGE, url="http://127.0.0.1:9/image.png")
    failure = (await engine.send(plan).ended()).failure
    if not (failure and "non-public" in failure.cause):
        raise CheckWarning(
            f"a media URL at a private address is not refused as such: {failure or 'an answer'}",
            "unset the engine's TRTLLM_MEDIA_ALLOW_PRIVATE_URLS, or give the sidecar "
            "DYN_MM_ALLOW_REMOTE_URLS=0",
        )
    return "a media URL at a private address is refused"


async def abort(engine: EngineClient) -> str:
    running = await engine.ask(max_tokens=engine.long_answer).begun()
    twin = await engine.send(running.plan).begun()
    if running.code == "OK":
        raise CheckWarning("the request ended before it could be aborted", "use a longer context")
    expect(twin.code == "ALREADY_EXISTS", f"a repeated id gives {twin.code or 'an answer'}")
    first = await engine.control.abort(running.plan.request_id, REPLY_SECS)
    expect(first.status == lifecycle_pb2.ABORT_STATUS_ABORTED, "Abort does not find the request")
    cancelled = (await running.ended()).finish.reason == pb.FINISH_REASON_CANCELLED
    expect(cancelled, "an aborted request does not finish as cancelled")
    expect(running.usage.prompt_tokens, "an aborted request ends without its usage")
    await engine.control.abort(new_id(), REPLY_SECS)
    return "a live id is refused, Abort ends it with usage, and an unknown id does no harm"


async def rank_targeting(engine: EngineClient) -> str | None:
    if not engine.info.targets_ranks:
        return None
    ranks = engine.settings.ranks
    await asyncio.gather(*(engine.ask(routing={"dp_rank": n}).served() for n in range(ranks)))
    beyond = engine.send(replace(engine.plan(dynamo_request()), metadata=[(RANK_KEY, str(ranks))]))
    _expect_refusal(await beyond.ended(), "a rank that does not exist")
    return f"each of {ranks} ranks takes a request, and no other does"


async def transport(engine: EngineClient) -> str:
    plan = engine.plan(dynamo_request(agent_context={"session_id": new_id()}))
    plan.message.extra["padding"] = "x" * (8 << 20)
    plan.metadata = [("traceparent", f"00-{'1' * 32}-{'1' * 16}-00")]
    await engine.send(plan).served()
    return "an 8 MiB request passes, with a trace context and a conversation id"


async def keepalive(engine: EngineClient) -> str:
    if engine.timeout_secs <= _PINGS * PING_INTERVAL_SECS:
        raise CheckWarning("not checked, for lack of time", "raise --timeout-secs")
    # The link closes by itself if a ping goes unanswered.
    connection = Http2Connection(engine.control.address, REPLY_SECS, PING_TIMEOUT_SECS)
    link = connection.link()
    try:
        await link.settled.wait()
        for number in range(_PINGS):
            await asyncio.sleep(PING_INTERVAL_SECS if number else 0)
            link.ping()
        for _ in range(_PINGS):
            await EngineCall(Pool([connection]), engine.plan(dynamo_request(max_tokens=1))).ended()
            link.ping()
        # A server first answers the ping that is one too many.
        await asyncio.sleep(POLL_SECS)
        if reason := link.multiplexer.closing_reason:
            raise CheckWarning(
                f"the sidecar's pings ended the connection ({reason})",
                "permit them in any proxy before the engine, or a long prefill may be cut",
            )
    finally:
        await connection.close()
    return f"it answers a ping every {PING_INTERVAL_SECS} s, and one after each answer"


async def burst(engine: EngineClient) -> str:
    calls = [engine.ask(new_prompt(4), 1) for _ in range(_BURST)]
    with suppress(asyncio.TimeoutError):
        await asyncio.wait_for(asyncio.gather(*(r.ended() for r in calls)), engine.timeout_secs / 2)
    ended = [await call.served() for call in calls if call.code]
    expect(ended, "no request of the burst was served")
    if len(ended) < _BURST:
        raise CheckWarning(
            f"none of {_BURST} requests was refused, but only {len(ended)} were served in time",
            "for a slow engine, raise --timeout-secs",
        )
    return f"{_BURST} requests at once are all served"


async def inference_probe(engine: EngineClient) -> str:
    await ask_engine(engine.pool, engine.settings, HEALTH_CHECK_REQUEST, engine.timeout_secs)
    return "the sidecar's salted test token is made"


CHECKS = (
    event_order,
    stop_tokens,
    stop_strings,
    sampling,
    least_numbers,
    prompt_logprobs,
    guided_decoding,
    structural_tags,
    prefix_cache,
    private_media,
    abort,
    rank_targeting,
    transport,
    inference_probe,
    bad_prompts,
    keepalive,
    burst,
)
