"""Whether each rank's KV events can be reached, arrive, and can be replayed."""

import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing, closing
from functools import partial

from zmq.asyncio import Context

from sidecar.common import SidecarError
from sidecar.tools import CheckWarning, expect
from sidecar.tools.doctor.client import EngineClient, new_id, new_prompt
from sidecar.worker.kv_events.batch import Batch, BlockStored, Unreadable, read_batch
from sidecar.worker.kv_events.prompts import Layout, layout_of_first_block
from sidecar.worker.kv_events.sockets import Backlog, Disconnected, SourceSockets
from sidecar.worker.kv_events.sources import NoEvents, Source

# The first batch can be lost while the subscription is on its way.
_ATTEMPTS = 4
# A subscription starts unseen, so a silence this long means that another prompt is needed.
_PATIENCE_SECS = 1


def checks_of(engine: EngineClient) -> dict[str, Callable[[EngineClient], Awaitable[str | None]]]:
    if not (feed := engine.settings.kv_feed):
        return {"KV events": _explain_absence}
    ranks = {f"KV events, rank {s.rank}": partial(_check_source, source=s) for s in feed.sources}
    return {**ranks, "block hashes": partial(_check_hashes, source=feed.sources[0])}


async def _explain_absence(engine: EngineClient) -> str:
    if isinstance(why := engine.settings.why_no_feed, NoEvents):
        raise CheckWarning("none, so KV routing cannot see this engine's cache", str(why))
    raise SidecarError("they are meant to flow, but cannot", str(why))


async def _connect(context: Context, source: Source) -> SourceSockets:
    for ipv6 in (False, True):
        link = SourceSockets(context, Backlog(), source, lambda: None, ipv6=ipv6)
        try:
            await link.connect()
        except Disconnected:
            link.close()
        else:
            return link
    raise SidecarError(
        f"{source.live} cannot be reached",
        "check the name and the firewall, or name the address with --kv-events-endpoint",
    )


async def _provoke_store(engine: EngineClient, link: SourceSockets, rank: int) -> Batch | None:
    for _ in range(_ATTEMPTS):
        prompt = new_prompt(engine.block_size * 2 + 1)
        await engine.ask(prompt, 1, routing={"dp_rank": rank}).served()
        while batch := await link.next_batch(_PATIENCE_SECS):
            checked = read_batch(batch.payload, rank, engine.block_size)
            expect(
                checked.other_block_size is None,
                f"its blocks have {checked.other_block_size} tokens, not {engine.block_size}",
                f"pass --kv-block-size {checked.other_block_size} to the sidecar",
            )
            if any(isinstance(event, BlockStored) for event in checked.usable):
                return batch
    return None


async def _check_replay(link: SourceSockets, source: Source, batch: Batch) -> None:
    if source.replay is None:
        raise CheckWarning(
            f"{source.live} publishes, but without a replay a lost batch clears the rank",
            "set kv_cache_config.kv_events_config.replay_endpoint",
        )
    async with aclosing(link.replay(batch.number, unless_live=False)) as replayed:
        first = await anext(replayed, None)
    expect(first == batch, f"{source.replay} does not replay", "check that port and its firewall")


async def _check_source(engine: EngineClient, source: Source) -> str:
    with Context() as context, closing(await _connect(context, source)) as link:
        try:
            batch = await _provoke_store(engine, link, source.rank)
        except Unreadable as error:
            raise SidecarError(f"a batch cannot be read: {error}") from None
        except Disconnected:
            raise SidecarError(f"{source.live} hung up", "read the engine's log") from None
        if batch is None and engine.settings.ranks > 1 and not engine.info.targets_ranks:
            raise CheckWarning(
                f"{source.live} is reachable but silent; this engine chooses the rank itself",
                "run this again under load",
            )
        if batch is None:
            raise SidecarError(
                f"{source.live} is reachable, but publishes no stored blocks",
                "set kv_cache_config.use_kv_cache_manager_v2 and enable_block_reuse; "
                "TensorRT-LLM 1.3 also needs TLLM_KV_CACHE_MANAGER_V2_BACKEND=python",
            )
        await _check_replay(link, source, batch)
    return f"{source.live} publishes, and {source.replay} replays"


async def _store_of_own_prompt(
    engine: EngineClient, link: SourceSockets, rank: int, salt: str | None
) -> BlockStored | None:
    size = engine.block_size
    for _ in range(_ATTEMPTS):
        prompt = new_prompt(size * 2 + 1)
        routing = {"dp_rank": rank, "cache_salt": salt}
        await engine.ask(prompt, 1, routing=routing, _HEALTH_CHECK=bool(salt)).served()
        # Under load, other requests' batches never cease.
        deadline = time.monotonic() + _PATIENCE_SECS
        while time.monotonic() < deadline and (batch := await link.next_batch(_PATIENCE_SECS)):
            for event in read_batch(batch.payload, rank, size).usable:
                if isinstance(event, BlockStored) and event.token_ids[:size] == prompt[:size]:
                    return event
    return None


async def _layout_under(engine: EngineClient, source: Source, salt: str | None) -> Layout | None:
    """Raises Disconnected if no event of ours arrives."""
    with Context() as context, closing(await _connect(context, source)) as link:
        store = await _store_of_own_prompt(engine, link, source.rank, salt)
    if store is None:
        raise Disconnected
    return layout_of_first_block(store.block_hashes[0], store.token_ids[: engine.block_size], salt)


async def _check_hashes(engine: EngineClient, source: Source) -> str | None:
    try:
        if layout := await _layout_under(engine, source, new_id()):
            return f"they have the {layout.name.lower()} layout, so KV routing can heal itself"
        # This prompt is random, so it shares no block with any traffic either.
        layout = await _layout_under(engine, source, None)
    except (SidecarError, Unreadable, Disconnected):
        return None  # the check of that rank says why
    if layout:
        raise CheckWarning(
            "the sidecar cannot compute those of salted prompts, which so get no cache affinity",
            "upgrade the sidecar, or report the engine's version",
        )
    raise CheckWarning(
        "their layout is unknown, so KV routing cannot heal after lost events or a restart",
        "keep the replay socket on, with ample buffer_steps, and report the engine's version",
    )
