"""The routes of --probe-port."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from importlib.metadata import version

from sidecar.config import Config
from sidecar.config.parser import SETTINGS
from sidecar.lifecycle.http import Reply, Request
from sidecar.lifecycle.state import Lifecycle, State
from sidecar.text import printable
from sidecar.worker.dispatcher import Dispatcher
from sidecar.worker.handler import Handler
from sidecar.worker.presence import Presence


@dataclass
class Probes:
    config: Config
    machine: Lifecycle
    presence: Presence
    handler: Handler
    dispatcher: Dispatcher
    drain: Callable[[], Awaitable[None]]

    async def answer(self, request: Request) -> Reply:
        machine = self.machine
        summary: dict[str, object] = {"state": machine.state.value, "reason": machine.reason}
        match "GET" if request.method == "HEAD" else request.method, request.path:
            case "GET", "/live":
                return 200, summary
            case "GET", "/ready":
                return 200 if machine.state is State.SERVING else 503, summary
            case "GET", "/engine/live":
                stuck = machine.stuck_secs >= self.config.engine_stuck_timeout_secs
                return 503 if stuck else 200, {
                    **summary,
                    "stuck_secs": round(machine.stuck_secs, 1),
                }
            case "GET", "/status":
                return 200, {**summary, **self._details()}
            case "POST", "/drain":
                return await self._drain(request)
            # The engine fetches media URLs for clients, so a GET from loopback proves nothing.
            case _, "/drain":
                return 405, {"error": "use POST"}
        return 404, {"error": "use GET /live, /ready, /engine/live or /status, or POST /drain"}

    async def _drain(self, request: Request) -> Reply:
        if not request.from_loopback:
            return 403, {"error": "only a caller on loopback may drain; use an exec hook"}
        await self.drain()
        return 200, {"state": "drained"}

    def _details(self) -> dict[str, object]:
        config = self.config
        settings = {
            name: {"value": getattr(config, name), "source": config.sources[name]}
            for name in SETTINGS
            if name != "canary_payload"  # it holds a prompt
        }
        engine = None
        if target := self.presence.target:
            server = target.engine.server
            engine = {
                "name": printable(server.engine_name),
                "version": printable(server.engine_version),
                "instance_id": printable(server.instance_id),
                "model": printable(target.engine.model_name),
            }
            if config.context_length is None:
                settings["context_length"] = {"value": target.context_length, "source": "engine"}
        return {
            "version": version("trtllm-sidecar"),
            "worker_id": self.presence.worker_id,
            "engine": engine,
            "settings": settings,
            "open_requests": self.handler.open_requests,
            "open_engine_calls": len(self.dispatcher.exchanges),
            "tasks": len(asyncio.all_tasks()),
        }
