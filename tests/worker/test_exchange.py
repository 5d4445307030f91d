import asyncio

from sidecar.translate.request import Expectation
from sidecar.translate.stream import AnswerStream
from sidecar.worker.exchange import Exchange
from sidecar.worker.yielding import YieldingOutlet
from tests.support.messages import finished, tokens


async def test_each_held_token_gets_a_wait_of_its_own(monkeypatch):
    timers, loop = [], asyncio.get_running_loop()
    call_later = loop.call_later

    def recording(*arguments):
        timers.append(call_later(*arguments))
        return timers[-1]

    monkeypatch.setattr(loop, "call_later", recording)
    expected = Expectation("id", 1, 9, choices=2, stop_ids=frozenset({2}))
    exchange = Exchange(AnswerStream(expected), YieldingOutlet())
    for message in (tokens(2), finished(), tokens(2, index=1)):
        exchange.on_message(message)
    assert [timer.cancelled() for timer in timers] == [True, False]
    exchange.cancel()
    assert timers[1].cancelled()
