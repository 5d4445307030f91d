"""Dynamo's real frontend in this process, with a discovery of its own and scripted workers.

It needs a process to itself, with the variables of `child.run_private`.
"""

import asyncio
import json
import os
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from sidecar.common import FAST_POLL_SECS, REPLY_SECS, SidecarError
from sidecar.common.address import reserve_port
from sidecar.common.fetching import FetchFailed, fetch
from sidecar.common.tasks import run_until_one_ends, spawn, watch_spawned
from sidecar.dynamo_io.cards import Card, add_card
from sidecar.dynamo_io.frontend import listed_models, serve_frontend
from sidecar.dynamo_io.runtime import Endpoint, Runtime
from sidecar.dynamo_io.servers import Planes

Json = dict[str, Any]


@dataclass
class Exchange:
    # What the worker was sent, if the frontend got that far.
    request: Json = field(default_factory=dict)
    # The HTTP reply, or each event of a streamed one.
    replies: list[Json] = field(default_factory=list)
    error: str | None = None


class _Worker:
    def __init__(self) -> None:
        self.answer: Sequence[list[int]] = ()
        self.request: Json = {}

    async def generate(self, request: Json) -> AsyncIterator[Json]:
        self.request = request
        for tokens in self.answer:
            yield {"token_ids": tokens}
        yield {"token_ids": [], "finish_reason": "stop"}


class PrivateFrontend:
    def __init__(self) -> None:
        self._runtime = Runtime(Planes("mem", "tcp", "zmq"))
        self._workers: dict[str, _Worker] = {}
        self._port = reserve_port()
        self._url = f"http://127.0.0.1:{self._port}"

    def start(self) -> None:
        spawn(serve_frontend(self._runtime, "127.0.0.1", self._port))

    async def add(self, card: Card) -> Endpoint:
        endpoint = Endpoint(self._runtime, f"trial{len(self._workers)}.backend.generate")
        self._workers[card.model_name] = worker = _Worker()
        await add_card(endpoint, card, set())
        spawn(endpoint.serve(worker.generate))
        return endpoint

    async def loaded(self, names: Sequence[str], timeout_secs: float) -> list[str]:
        """Those that it has loaded by then. Only its log says why it cannot load one."""
        deadline = time.monotonic() + timeout_secs
        listed: list[str] = []
        while not set(names) <= set(listed) and time.monotonic() < deadline:
            await asyncio.sleep(FAST_POLL_SECS)
            with suppress(FetchFailed):
                listed = await asyncio.to_thread(listed_models, self._url)
        return [name for name in names if name in listed]

    async def chat(self, name: str, body: Json, answer: Sequence[list[int]] = ()) -> Exchange:
        """One at a time for each model. `answer` has the tokens of each of the worker's chunks."""
        worker = self._workers[name]
        worker.answer = answer
        worker.request = {}
        url = f"{self._url}/v1/chat/completions"
        deadline = time.monotonic() + REPLY_SECS
        while True:
            try:
                content = await asyncio.to_thread(fetch, url, {"model": name, **body}, REPLY_SECS)
                break
            except FetchFailed as error:
                # It lists a model a moment before it knows the worker.
                if error.status not in (404, 503) or time.monotonic() > deadline:
                    return Exchange(worker.request, error=str(error))
                await asyncio.sleep(FAST_POLL_SECS)
        lines = (line.removeprefix(b"data: ") for line in content.splitlines())
        return Exchange(worker.request, [json.loads(line) for line in lines if line[:1] == b"{"])


def tell_parent(**fields: object) -> None:
    print(json.dumps(fields), flush=True)


def run_as_child(work: Callable[[Json], Awaitable[None]]) -> None:
    """Runs `work` on the job that the parent has passed, and exits."""
    loop = asyncio.new_event_loop()
    # The input closes when the parent has gone.
    loop.add_reader(sys.stdin, os._exit, 1)
    try:
        loop.run_until_complete(run_until_one_ends(watch_spawned(), work(json.loads(sys.argv[1]))))
    except SidecarError as error:
        tell_parent(refusal=(error.cause, error.remedy))
    os._exit(0)
