"""A slow request can be seen while it runs and afterwards, and found in the log by any id."""

import json

from tests.support.stack import http
from tests.support.waiting import wait_until

TRACE = "0af7651916cd43dd8448eb211c80319c"
HEADERS = {"x-request-id": 'mine "7"', "traceparent": f"00-{TRACE}-b7ad6b7169203331-01"}


def requests_of(worker):
    return http.get(f"{worker.probe_url}/requests").json()


def test_a_silent_engine_is_listed_and_logged_once_with_every_id(stack):
    stack.variables["DYN_LOGGING_JSONL"] = "1"
    worker = stack.worker(sidecar={"slow_request_secs": 1})
    frontend = stack.frontend().wait_ready()
    worker.engine.inject("stall", after_tokens=2)
    messages = [{"role": "user", "content": "w777"}]
    with frontend.raw_chat(HEADERS, messages=messages, max_tokens=9):
        wait_until(lambda: any(r["silent_secs"] > 2.5 for r in requests_of(worker)["open"]))
        (shown,) = requests_of(worker)["open"]
    ids = {"request_id": shown["request_id"], "x_request_id": 'mine "7"', "trace_id": TRACE}
    facts = {"state": "streaming", "waits_for": "engine", "prompt_tokens": 5, "output_tokens": 2}
    assert (ids | facts).items() <= shown.items()

    lines = list(map(json.loads, worker.sidecar.log.splitlines()))
    (line,) = (line for line in lines if "slow side" in line["message"])
    assert ids.items() <= line.items()
    assert "the engine is the slow side (state streaming" in line["message"]
    (ordinary,) = (line for line in lines if line["message"].startswith("now serving"))
    assert line.keys() - ids.keys() == ordinary.keys()

    wait_until(lambda: not requests_of(worker)["open"])
    slowest = requests_of(worker)["slowest"][0]
    assert (ids | {"state": "cancelled"}).items() <= slowest.items()
    assert slowest["longest_wait_secs"] >= 2
    assert "w777" not in worker.sidecar.log + str(requests_of(worker))

    worker.engine.inject("status", code="INTERNAL", message="no luck")
    frontend.post("chat/completions", HEADERS, messages=messages)
    (line,) = (
        json.loads(line)
        for line in worker.sidecar.log.splitlines()
        if "no luck" in line and "log.file" in line
    )
    assert (line["trace_id"], line["x_request_id"]) == (TRACE, 'mine "7"')
