"""A slow request can be seen while it runs and afterwards, and found in the log by any id."""

import json
import re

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

    found = stack.command("status", "--json", '--request=mine "7"')
    assert json.loads(found.stdout)["requests"][0]["worker_id_hex"] == worker.name

    worker.engine.inject("status", code="INTERNAL", message="no luck")
    frontend.post("chat/completions", HEADERS, messages=messages)
    (line,) = (
        json.loads(line)
        for line in worker.sidecar.log.splitlines()
        if "no luck" in line and "log.file" in line
    )
    assert (line["trace_id"], line["x_request_id"]) == (TRACE, 'mine "7"')


def test_a_slow_request_is_followed_from_its_clients_id_to_queue_prefill_and_transfer(stack):
    # With a batch size of 1, the nightly's admission gate would hold the request in our place.
    prefill = stack.worker("prefill", sidecar={"answer_check_secs": 0}, prefill_ms_per_token=10)
    decode = stack.worker("decode")
    frontend = stack.frontend().wait_ready()
    with frontend.raw_chat(messages=[{"role": "user", "content": "w11 " * 300}], max_tokens=1):
        wait_until(lambda: prefill.engine.state["open_requests"])
        reply = frontend.post(headers={"x-request-id": "mine-7"}, prompt=[12] * 200, max_tokens=1)
    assert reply.status_code == 200
    line = next(line for line in frontend.log.splitlines() if "mine-7" in line)
    request_id = re.findall(r"\brequest_id=([\w-]+)", line)[-1]
    shown = json.loads(stack.command("status", "--json", f"--request={request_id}").stdout)
    first, second = shown["requests"]
    assert (first["worker_id_hex"], second["worker_id_hex"]) == (prefill.name, decode.name)
    assert min(first["queue_secs"], first["prefill_secs"]) > 1 > second["transfer_secs"]
    assert "KV transfer" in stack.command("status", f"--request={reply.json()['id']}").stdout
    unknown = stack.command("status", "--request=other")
    assert (unknown.returncode, "No worker in" in unknown.stdout) == (1, True)
