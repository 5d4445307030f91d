"""A loopback HTTP port through which a test in another process steers the fake engine.

- `GET /state`: Counts of requests, their generated tokens, failed batches, blocks, sessions and
  waiting `health_status` faults, and the aborted ids. A sidecar's checks are counted apart.
- `GET /requests`: The record: each request, its metadata and its outcome.
- `GET /steps`: The true figures of the latest steps, with `--iteration-stats`.
- `POST /pace`: Sets `step_ms`.
- `POST /kv`: For one `rank`: `lose`, `forget` (never replay) or `garble` that many next batches,
  add `padding` bytes to the next, `evict` idle blocks, send raw hex `frames`, or set `connected` to
  false.
- `POST /faults`: Injects the fault in the JSON body.
- `POST /condition`: `{"wedged": true}` stops all steps, `{"ready": false}` reports not ready,
  `{"crash": true}` is a fatal error, `{"stale_load": true}` fails `GetLoad`, `{"transfers_fail":
  true}` fails every KV transfer from or to it, and `{"pool_poisoned": true}` every one to it.
  `answers` makes all answers wrong: `"nan"` gives NaN logits, `"one_token"` repeats one token,
  `"other_prompt"` answers another prompt, and `"other_cache"` has another prompt's KV in every
  cached block. `zeroed_layer` takes that layer out of the cpu source's model. `{}` ends all but the
  crash and the poison.
- `POST /reset`: Forgets the record and the waiting faults.
"""

import asyncio
import json
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from google.protobuf.json_format import MessageToDict

from sidecar.fake_engine.faults import DAMAGES, Fault
from sidecar.fake_engine.server import FakeEngine

_MAX_BODY_BYTES = 1 << 20


def _state(engine: FakeEngine) -> dict[str, Any]:
    scheduler = engine.scheduler
    return {
        "instance_id": scheduler.instance_id,
        "calls": engine.inference.calls,
        "test_tokens": len(engine.inference.probes),
        "answer_checks": len(engine.inference.checks),
        "open_requests": engine.open_requests,
        "generated_tokens": scheduler.generated_tokens,
        "failed_batches": scheduler.failed_batches,
        "queued": len(scheduler.queued),
        "running": len(scheduler.running),
        "used_blocks": sum(pool.used for pool in scheduler.pools),
        "sessions": {"held": len(scheduler.transceiver.held), **scheduler.transceiver.counts},
        "aborts": engine.aborts,
        "waiting_health_faults": len(engine.control.health_faults),
        "kv_streams": [
            {"batches": stream.batches, "subscribers": stream.subscribers}
            for stream in scheduler.kv_streams
        ],
    }


def _requests(engine: FakeEngine) -> list[dict[str, Any]]:
    return [
        {
            **vars(asked),
            "request": MessageToDict(asked.request, preserving_proto_field_name=True),
            "metadata": dict(asked.metadata),
        }
        for asked in engine.requests
    ]


def _set_condition(
    engine: FakeEngine,
    wedged: bool = False,
    ready: bool = True,
    crash: bool = False,
    stale_load: bool = False,
    transfers_fail: bool = False,
    pool_poisoned: bool = False,
    answers: str = "",
    zeroed_layer: int | None = None,
) -> None:
    if answers not in DAMAGES:
        raise ValueError(f"answers must be one of {DAMAGES}, not {answers!r}")
    engine.scheduler.source.zero_layer(zeroed_layer)
    engine.scheduler.damage = answers
    engine.control.load_is_stale = stale_load
    scheduler = engine.scheduler
    scheduler.transceiver.broken = transfers_fail
    scheduler.transceiver.pool_is_poisoned |= pool_poisoned
    scheduler.wedged = wedged
    scheduler.ready = ready and not scheduler.crashed.is_set()
    scheduler.wake()
    if crash:
        scheduler.crash("injected fatal error")


def _inject_kv_fault(
    engine: FakeEngine,
    rank: int = 0,
    lose: int = 0,
    forget: int = 0,
    garble: int = 0,
    padding: int = 0,
    evict: int = 0,
    frames: Sequence[str] = (),
    connected: bool = True,
) -> None:
    scheduler = engine.scheduler
    if rank not in range(len(scheduler.kv_streams)):
        raise ValueError("that rank publishes no KV events; see --kv-events-endpoint")
    stream = scheduler.kv_streams[rank]
    stream.lose = int(lose)
    stream.forget = int(forget)
    stream.garble = int(garble)
    stream.padding = int(padding)
    stream.set_connected(connected)
    if frames:
        stream.send([bytes.fromhex(frame) for frame in frames])
    scheduler.pools[rank].evict(evict)
    scheduler.wake()


async def _answer(engine: FakeEngine, route: str, body: Any) -> tuple[int, object]:
    match route:
        case "GET /state":
            pass
        case "GET /requests":
            return 200, _requests(engine)
        case "GET /steps":
            return 200, list(engine.scheduler.statistics.steps)
        case "POST /pace":
            engine.scheduler.step_ms = max(0.0, float(body["step_ms"]))
        case "POST /kv":
            _inject_kv_fault(engine, **body)
        case "POST /faults":
            engine.inject(Fault(**body))
        case "POST /condition":
            _set_condition(engine, **body)
        case "POST /reset":
            engine.inference.faults.clear()
            engine.inference.record.clear()
            engine.control.aborts.clear()
            engine.control.health_faults.clear()
            engine.scheduler.statistics.steps.clear()
        case _:
            return 404, {"error": "no such route; pydoc sidecar.fake_engine.admin lists them"}
    return 200, _state(engine)


@contextmanager
def serve_admin(engine: FakeEngine, port: int) -> Iterator[None]:
    loop = asyncio.get_running_loop()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            try:
                length = int(self.headers.get("content-length", 0))
                if not 0 <= length <= _MAX_BODY_BYTES:
                    raise ValueError(f"the body must be at most {_MAX_BODY_BYTES} bytes")
                body = json.loads(self.rfile.read(length) or "{}")
                answer = _answer(engine, f"{self.command} {self.path}", body)
                status, reply = asyncio.run_coroutine_threadsafe(answer, loop).result()
            except (TypeError, ValueError, KeyError, RecursionError, OSError) as error:
                status = 400
                reply = {"error": str(error)}
            self.send_response(status)
            self.send_header("content-type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        do_POST = do_GET

        def log_message(self, *_: object) -> None:
            """Tests poll this port; a line for each call would bury the log."""

    with ThreadingHTTPServer(("127.0.0.1", port), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
