"""A program that registers a card, and has a private frontend load it and render two chats.

Workaround, to 1.7: Dynamo computes a card only by registering it, the frontend says only in its log
why it cannot load a model, and nowhere why it cannot render a chat.
"""

import asyncio
import math

from sidecar.common import FAST_POLL_SECS
from sidecar.dynamo_io.cards import Card, CardWatch
from sidecar.worker.model import chats
from sidecar.worker.model.private_frontend import Json, PrivateFrontend, run_as_child, tell_parent


async def _failing_chat(frontend: PrivateFrontend, name: str) -> str | None:
    async def fails(body: Json) -> bool:
        return not (await frontend.chat(name, body)).request

    if await fails({"messages": [chats.USER]}):
        return "plain"
    if await fails(chats.tool_turn(None)) and not await fails(chats.tool_turn("")):
        return "null content"
    return None


async def _try(job: Json) -> None:
    card = Card(**job["card"])
    frontend = PrivateFrontend()
    endpoint = await frontend.add(card)
    watch = CardWatch(endpoint)
    while not (cards := await watch.read()):
        await asyncio.sleep(FAST_POLL_SECS)
    tell_parent(card=cards[endpoint.worker_id])
    if job["loads"]:
        frontend.start()
        await frontend.loaded([card.model_name], math.inf)
        is_chat = "chat" in card.endpoint_types
        failing = await _failing_chat(frontend, card.model_name) if is_chat else None
        tell_parent(result={"failing_chat": failing})


if __name__ == "__main__":
    run_as_child(_try)
