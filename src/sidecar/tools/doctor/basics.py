"""Whether a sidecar can serve this engine. Each check returns what it saw, or raises."""

import asyncio
import time
from dataclasses import replace

from sidecar.common import REPLY_SECS, Role, SidecarError
from sidecar.openengine.control import ControlError
from sidecar.openengine.handshake import EngineNotReady, check_health, denies, handshake
from sidecar.openengine.v1 import generation_pb2 as pb
from sidecar.tools import CheckWarning, expect
from sidecar.tools.doctor.client import FREED_WITHIN_SECS, SAFE_IDS, EngineClient, new_id
from sidecar.worker.config.engine_args import BINDS_FIXED_PORT
from sidecar.worker.engine_settings import effective_settings
from sidecar.worker.health.answers import ANSWER_TOKENS, LONG, own_prompts
from sidecar.worker.requests.engine_checks import makes_prefills

_SHORT_CONTEXT = 2048


async def reachability(engine: EngineClient) -> str:
    began = time.monotonic()
    try:
        await engine.control.health(REPLY_SECS)
    except ControlError as error:
        if error.is_silence:
            raise SidecarError(
                f"{engine.control.address} gives no answer in {REPLY_SECS} s",
                "check the address and any firewall; if they are right, restart the engine",
            ) from None
        if error.code == "UNAVAILABLE":
            raise SidecarError(
                error,
                "check the address. The port opens only once the model has loaded, and only with "
                "--grpc --grpc-protocol openengine. With --host 127.0.0.1, run this on its host",
            ) from None
    return f"{engine.control.address} answers in {(time.monotonic() - began) * 1000:.0f} ms"


async def schema(engine: EngineClient) -> str:
    config = engine.config
    engine.info = await handshake(
        engine.control, config.model_name, REPLY_SECS, with_sources=not config.disable_kv_events
    )
    server = engine.info.server
    return f"{server.engine_name} {server.engine_version}, revision {server.schema_revision}"


async def health(engine: EngineClient) -> str:
    try:
        await check_health(engine.control, REPLY_SECS)
    except EngineNotReady as error:
        raise SidecarError(
            error, "read the engine's log for a fatal error, and restart it"
        ) from None
    return "ready"


async def limits(engine: EngineClient) -> str:
    config = engine.config
    if not (config.context_length or engine.info.model.max_context_length):
        # The sidecar takes the model's own. These checks need no more than a short one.
        engine.settings = effective_settings(config, engine.info, _SHORT_CONTEXT)
        raise CheckWarning(
            "the engine reports no context length, so a sidecar takes the model's own",
            "if the engine's is shorter, start it with --max_seq_len",
        )
    engine.settings = settings = effective_settings(config, engine.info)
    capacity = engine.info.server.capacity
    limit = settings.context_length
    if 0 < (reported := engine.info.model.max_context_length) < limit:
        engine.settings = replace(settings, context_length=reported)
        raise CheckWarning(
            f"the context length is set to {limit}, but the engine's is {reported}",
            "make --context-length and --max_seq_len equal",
        )
    if (pool := settings.kv_cache_tokens) and pool < limit:
        raise CheckWarning(
            f"the KV cache holds {pool} tokens, which is less than the context length of {limit}, "
            "so the longest requests can never run",
            "lower --max_seq_len, or give the cache more memory in kv_cache_config",
        )
    figures = {
        "context": limit,
        "batch": capacity.max_running_requests,
        "tokens a step": capacity.max_batched_tokens,
        "block size": settings.block_size,
        "blocks a rank": settings.blocks_per_rank,
        "ranks": settings.ranks,
    }
    known = ", ".join(f"{name} {value}" for name, value in figures.items() if value)
    return f"'{engine.info.model_name}': {known}"


async def engine_config(engine: EngineClient) -> str | None:
    """Only the engine's file shows these, unless a request happens to meet one."""
    config = engine.config
    if not config.engine_args.values:
        return None
    prefills = config.disaggregation_mode is Role.PREFILL
    for key, harm, remedy in config.engine_args.harmful_settings(prefills=prefills):
        raise SidecarError(f"{key} {harm}", remedy)
    if config.engine_args.get(key := "perf_metrics_output_dir"):
        raise CheckWarning(
            f"{key} {BINDS_FIXED_PORT}", "leave it out, or run one engine on each host"
        )
    return "no setting in the engine's file is known to break serving"


async def capabilities(engine: EngineClient) -> str:
    info = engine.info
    generation = engine.info.model.generation
    offered = {
        "logprobs": generation.output_logprobs.supported,
        "prompt logprobs": generation.prompt_logprobs.supported,
        "guided decoding": generation.guided_decoding.supported,
        "cache salt": generation.supports_cache_salt,
        "media": info.model.supports_multimodal,
        "handoffs": info.server.kv_connector.enabled,
        "rank targeting": info.targets_ranks,
    }
    listed = ", ".join(name for name, is_offered in offered.items() if is_offered)
    if denies(generation.guided_decoding, "supported"):
        raise CheckWarning(
            f"{listed}; no guided decoding, so JSON output and a forced tool_choice get a 400",
            "set guided_decoding_backend: xgrammar in the engine's --config file",
        )
    return listed or "none reported, so the engine judges each request"


async def generation(engine: EngineClient) -> str:
    call = await engine.ask(max_tokens=8).ended()
    if call.failure and await makes_prefills(engine.pool, engine.settings, call.failure):
        engine.only_prefills = True
        raise CheckWarning(
            f"the engine takes only prefills, so no other request can check it: {call.failure}",
            "check it together with a decode engine, by --decode-endpoint",
        )
    await call.chunks()
    expect(len(call.tokens) == 8, f"{len(call.tokens)} tokens came, of 8")
    expect(call.finish.reason == pb.FINISH_REASON_LENGTH, "the finish reason is not length")
    return f"8 tokens, the first after {call.first_event_ms:.0f} ms"


async def answers(engine: EngineClient) -> str:
    """The sidecar's own checks of answers rely on this too."""
    prompts = own_prompts(None, None)
    # OpenEngine does not tell the vocabulary's size, and a toy model's is small.
    if (await engine.ask([max(prompts[LONG].ids)], 1).ended()).failure:
        prompts = own_prompts(SAFE_IDS.stop, None)
    found = {}
    salt = {"cache_salt": new_id() if engine.info.takes_salt else None, "dp_rank": 0}
    for name, prompt in prompts.items():
        if prompt.copy and len(prompt.ids) + ANSWER_TOKENS <= engine.settings.context_length:
            call = await engine.ask(prompt.ids, ANSWER_TOKENS, routing=salt).served()
            found[name] = prompt.is_copied_by(call.tokens)
    if failed := [name for name, is_copy in found.items() if not is_copy]:
        raise CheckWarning(
            f"the model fails to go on with a repeated sequence ({', '.join(failed)}), which any "
            "language model should",
            "read its answer to a question. `trtllm-sidecar status` compares it with its peers",
        )
    return "it goes on with a repeated sequence, also a long one and from its cache"


async def logprobs(engine: EngineClient) -> str:
    if denies(engine.info.model.generation.output_logprobs, "supported"):
        raise CheckWarning(
            "the engine has none, so such requests get a 400", "use the PyTorch backend"
        )
    chunks = await engine.ask(output_options={"logprobs": 2}).chunks()
    counts = [len(top) for chunk in chunks for top in chunk.get("top_logprobs", ())]
    expect(len(counts) == 4 and min(counts) >= 2, f"4 tokens have {counts} candidates, not 2 each")
    return "each token has its logprob and 2 candidates"


async def cancellation(engine: EngineClient) -> str:
    blocks = await engine.idle_blocks()
    call = await engine.ask(max_tokens=engine.long_answer).running()
    call.cancel()
    plan = call.plan
    # The engine refuses an id for as long as its request runs.
    plan.message.stopping.max_tokens = 1
    began = time.monotonic()
    while (again := await engine.send(plan).ended()).code == "ALREADY_EXISTS":
        if time.monotonic() - began > FREED_WITHIN_SECS:
            await engine.control.abort(plan.message.request_id, REPLY_SECS)
            raise SidecarError(f"a cancelled request still runs after {FREED_WITHIN_SECS} s")
        await asyncio.sleep(0.05)
    await again.chunks()
    freed = None if blocks is None else await engine.frees_blocks(down_to=blocks)
    expect(freed is not False, "a cancelled request keeps its KV blocks")
    seen = "its KV blocks are freed" if freed else "only an idle engine's KV load could show more"
    return f"the engine ends a cancelled call; {seen}"


async def load(engine: EngineClient) -> str:
    try:
        sample = await engine.control.load(REPLY_SECS)
    except ControlError as error:
        raise CheckWarning(
            error, "the router gets no KV load meanwhile; see the engine's log"
        ) from None
    if not sample.HasField("used_kv_blocks"):
        raise CheckWarning(
            "no KV load is reported, so the frontend's busy threshold cannot work",
            "start TensorRT-LLM 1.4 with --openengine-enable-load-metrics",
        )
    blocks = f"{sample.used_kv_blocks} of {sample.total_kv_blocks} KV blocks in use"
    return f"{blocks}, {sample.running_requests} requests open"
