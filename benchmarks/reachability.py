"""Finds the longest time for which each worker said that it was ready, and answered nothing."""

import asyncio
import threading
import time
from contextlib import contextmanager, suppress

import httpx
import uvloop

from benchmarks.client import ask

PAUSE_SECS = 0.25


class Reachability:
    """Sends requests of its own at a fixed rate, since the other clients may all be waiting."""

    def __init__(self, workers, port, models):
        self.longest_secs = dict.fromkeys(workers, 0.0)
        # When each of those times ended, by the clock of the logs.
        self.ended_at = {}
        self._workers, self._port, self._models = workers, port, models
        self._stop = threading.Event()

    @contextmanager
    def watching(self):
        self._stop.clear()
        threads = [threading.Thread(target=self._watch, args=[name]) for name in self._workers]
        threads.append(threading.Thread(target=uvloop.run, args=[self._send()]))
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            self._stop.set()
            for thread in threads:
                thread.join()

    async def _send(self):
        asking = set()
        while not self._stop.is_set():
            for model in self._models:
                body = {"model": model, "prompt": [10], "max_tokens": 2}
                asking.add(task := asyncio.create_task(ask(self._port, body)))
                task.add_done_callback(asking.discard)
            await asyncio.sleep(PAUSE_SECS)
        await asyncio.gather(*asking)

    def _watch(self, name):
        worker, answered, since = self._workers[name], None, time.monotonic()
        while not self._stop.wait(2 * PAUSE_SECS):
            began, ready, latest = time.monotonic(), worker.probe("/ready") == 200, answered
            with suppress(httpx.TransportError):
                latest = worker.metric("sidecar_requests_total", outcome="completed")
            if not ready or latest != answered:
                answered, since = latest, time.monotonic()
            if (secs := round(began - since, 1)) > self.longest_secs[name]:
                self.longest_secs[name] = secs
                self.ended_at[name] = time.strftime("%H:%M:%S UTC", time.gmtime())
