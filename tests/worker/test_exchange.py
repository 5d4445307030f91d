import asyncio

import pytest

from sidecar.translate.legs import PrefillStream
from sidecar.translate.request import Expectation
from sidecar.translate.stream import AnswerStream
from sidecar.worker.exchange import Exchange
from sidecar.worker.yielding import YieldingOutlet
from tests.support.messages import finished, message, tokens


async def test_each_held_token_gets_a_wait_of_its_own(monkeypatch):
    timers, loop = [], asyncio.get_running_loop()
    call_later = loop.call_later

    def recording(*arguments):
        timers.append(call_later(*arguments))
        return timers[-1]

    monkeypatch.setattr(loop, "call_later", recording)
    expected = Expectation("id", 1, 9, choices=2, stop_ids=frozenset({2}))
    exchange = Exchange(AnswerStream(expected), YieldingOutlet())
    for payload in (tokens(2), finished(), tokens(2, index=1)):
        exchange.on_messages([payload])
    assert [timer.cancelled() for timer in timers] == [True, False]
    exchange.cancel()
    assert timers[1].cancelled()


@pytest.mark.parametrize("ending", ["cancel", "lost connection", "error event"])
async def test_a_prefill_keeps_its_handoff_whatever_follows(ending):
    outlet = YieldingOutlet()
    exchange = Exchange(PrefillStream(Expectation("id", 1, 1)), outlet)
    exchange.on_messages([message(prefill_ready={"kv_session": {"session_id": "7"}})])
    if ending == "cancel":
        exchange.cancel(killed=False)
    elif ending == "error event":
        exchange.on_messages([message(error={})])
    exchange.on_status("UNAVAILABLE", "")
    (chunk,) = [chunk async for chunk in outlet.chunks_of(exchange.answered.wait())]
    assert (chunk["disaggregated_params"]["session_id"], exchange.failure) == ("7", None)
