import asyncio
import threading

from sidecar.worker.requests.egress import Egress
from tests.support.waiting import eventually


class Client:
    """Takes 128 chunks, as Dynamo's queue does, and then blocks until it is told to read."""

    def __init__(self, reading):
        self.numbers, self.reading = [], threading.Event()
        if reading:
            self.reading.set()

    def send(self, chunk):
        if len(self.numbers) >= 128:
            assert self.reading.wait(60)
        self.numbers.append(chunk["number"])


async def test_many_stalled_clients_block_nobody_and_their_threads_end():
    egress = Egress()
    clients = [Client(reading=number == 40) for number in range(41)]
    sinks = [egress.sink(client) for client in clients]
    for number in range(300):
        for sink in sinks:
            sink.put({"number": number})
        await asyncio.sleep(0)
    delivered = []
    for sink in sinks:
        sink.after_backlog(lambda: delivered.append(True))
    await eventually(lambda: delivered)
    assert (clients[40].numbers, len(delivered)) == (list(range(300)), 1)
    await eventually(lambda: egress.parked_threads >= 39, "a thread on each stalled client")

    for client in clients:
        client.reading.set()
    await eventually(lambda: len(delivered) == 41)
    assert all(client.numbers == list(range(300)) for client in clients)
    egress.close()
    await eventually(lambda: egress.parked_threads == -2, "even the threads that wait for work")


async def test_slow_chunks_hold_up_no_token_and_go_one_at_a_time(monkeypatch):
    class Scorer(Client):
        def send(self, chunk):
            self.numbers.append(chunk["number"])
            assert self.reading.wait(60)

    monkeypatch.setattr("sidecar.worker.requests.egress._SLOW_STUCK_AFTER_SECS", 600)
    egress = Egress()
    scorer = Scorer(reading=False)
    for number in range(20):
        sink = egress.sink(scorer)
        sink.expect_slow_chunks()
        sink.put({"number": number})
    light = egress.sink(Client(reading=True))
    for number in range(300):
        light.put({"number": number})
    await light.delivered()
    await eventually(lambda: scorer.numbers)
    assert scorer.numbers == [0]
    scorer.reading.set()
    await eventually(lambda: scorer.numbers == list(range(20)))
    egress.close()


async def test_stalled_clients_take_no_more_threads_than_the_limit(monkeypatch):
    monkeypatch.setattr("sidecar.worker.requests.egress.MAX_SENDER_THREADS", 8)
    egress = Egress()
    clients = [Client(reading=False) for _ in range(40)]
    for client in clients:
        sink = egress.sink(client)
        for number in range(200):
            sink.put({"number": number})
    await eventually(lambda: sum(len(client.numbers) == 128 for client in clients) >= 8)
    # Long enough for many doublings.
    await asyncio.sleep(0.1)
    assert egress.parked_threads == 7
    for client in clients:
        client.reading.set()
    await eventually(lambda: all(client.numbers == list(range(200)) for client in clients))
    egress.close()
