"""Each workaround in dynamo_io, against the real runtime.

A failure means that Dynamo has changed: the workaround is no longer needed, or no longer works.
"""

import asyncio
import json
import shutil
import socket
import subprocess
import sys
import threading
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from dynamo import _core, llm
from dynamo.runtime import Client, DistributedRuntime

from sidecar.common.tasks import spawn
from sidecar.dynamo_io import cards, connections, offers
from sidecar.dynamo_io.errors import DynamoError, LeaseLost, NoSuchCard, typed_errors
from sidecar.dynamo_io.frontend import listed_endpoints
from sidecar.dynamo_io.runtime import UNBLOCKED_SENDS, Endpoint, Runtime, client_has_gone
from sidecar.dynamo_io.servers import CONNECT_TIMEOUT_VARIABLES, Planes
from sidecar.fake_engine import write_toy_model
from sidecar.tools.up.commands import loopback_variables
from tests.support.ports import free_port
from tests.support.stack import NIGHTLY_FRONTEND, ON_NIGHTLY, Stack, http
from tests.support.tiers import exhaustive_but
from tests.support.waiting import eventually, wait_until


@pytest.fixture
def variables(tmp_path, monkeypatch):
    for name, value in loopback_variables(tmp_path / "discovery").items():
        monkeypatch.setenv(name, value)


@pytest.fixture
async def endpoint(variables):
    runtime = Runtime(Planes("file", "tcp", "zmq"))
    yield Endpoint(runtime, "test.backend.generate")
    runtime.shutdown()


@pytest.fixture
def card(tmp_path):
    return cards.Card(str(write_toy_model(tmp_path / "toy")), "toy", ("chat",))


def names_about(topic, *owners):
    return {name for owner in owners for name in dir(owner) if topic in name.lower()}


def python(stack, program, **variables):
    """Its output. A program of its own can have variables that Dynamo reads only once."""
    command = [sys.executable, "-c", f"{program}\nimport os; os._exit(0)"]
    variables = stack.variables | {"PYTHONUNBUFFERED": "1", **variables}
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=90)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


async def test_only_the_text_of_an_error_tells_a_lost_card_or_lease(endpoint, card, tmp_path):
    with pytest.raises(NoSuchCard) as never_there:
        await cards.set_taints(endpoint, set())
    await cards.add_card(endpoint, card, {"a"})
    (path,) = tmp_path.glob("discovery/v1/mdc/*")
    written = path.stat().st_ino, path.read_bytes()
    await cards.set_taints(endpoint, {"a"})
    assert (path.stat().st_ino, path.read_bytes()) == written
    path.unlink()
    with pytest.raises(NoSuchCard) as gone:
        await cards.set_taints(endpoint, {"a"})
    shutil.rmtree(tmp_path / "discovery")
    with pytest.raises(LeaseLost) as lost:
        await cards.add_card(endpoint, card, set())
    assert {type(raised.value.__cause__) for raised in (never_there, gone, lost)} == {Exception}


async def test_a_runtime_that_has_ended_gives_a_lost_lease(endpoint):
    async def watch_until_it_fails():
        while True:
            await endpoint.sibling(f"other{free_port()}").watch()

    endpoint.runtime.shutdown()
    with pytest.raises(LeaseLost):
        await asyncio.wait_for(watch_until_it_fails(), 15)


@pytest.mark.parametrize("bug", [TypeError, KeyError, ValueError, AttributeError, RuntimeError])
def test_a_bug_of_ours_is_not_taken_for_dynamos(bug):
    with pytest.raises(bug), typed_errors():
        raise bug("lease not found")


def test_dynamos_text_is_escaped_and_bounded():
    with pytest.raises(DynamoError) as raised, typed_errors():
        raise Exception("a\nb" * 1000)
    assert str(raised.value).isprintable()
    assert len(str(raised.value)) < 500


async def test_cards_show_only_through_a_subscriber_of_forward_passes(endpoint, card):
    assert names_about("card", Client, DistributedRuntime, endpoint.native, _core.Instance) == set()
    await cards.add_card(endpoint, card, set())
    with closing(cards.CardWatch(endpoint)) as watch:
        assert (await watch.read())[endpoint.worker_id]["display_name"] == "toy"


@pytest.mark.parametrize("mode", exhaustive_but(["round-robin", "random", "kv"], "round-robin"))
async def test_a_frontend_chooses_no_instance_that_lacks_a_card(endpoint, tmp_path, request, mode):
    returning = Endpoint(Runtime(Planes("file", "tcp", "zmq")), "test.backend.generate")
    request.addfinalizer(returning.runtime.shutdown)
    chosen = []

    async def serve(worker):
        async def handler(request, context):
            chosen.append(worker)
            yield {"token_ids": [20], "finish_reason": "length"}

        await worker.serve(handler, graceful_shutdown=False)

    def listed():
        return len(http.get(f"{frontend.url}/health?instances=true").json()["instances"])

    def reaches_returning():
        assert frontend.answers()
        return returning in chosen

    with Stack(tmp_path) as stack:
        card = cards.Card(stack.model, stack.model, ("completions",))
        await cards.add_card(endpoint, card, set())
        serving = [spawn(serve(worker)) for worker in (endpoint, returning)]
        frontend = await asyncio.to_thread(stack.frontend(router_mode=mode).wait_ready)
        await eventually(lambda: listed() == 2)
        for _ in range(30):
            assert not await asyncio.to_thread(reaches_returning)
        await cards.add_card(returning, card, set())
        await asyncio.to_thread(wait_until, reaches_returning)
    for worker in (endpoint, returning):
        worker.runtime.shutdown()
    await asyncio.gather(*serving)


def test_no_call_makes_a_card_or_tells_of_the_servers_or_the_gate():
    assert names_about("from_", _core.ModelDeploymentCard) == {"from_json_str"}
    public = {name for name in dir(DistributedRuntime) if not name.startswith("_")}
    assert not [name for name in public if any(w in name for w in ("etcd", "nats", "lease"))]
    assert names_about("admission", _core, llm, DistributedRuntime, _core.Endpoint) == set()


def test_the_gate_is_there_exactly_where_its_error_is(tmp_path):
    with Stack(tmp_path) as stack:
        worker = stack.worker("decode")
        status = worker.wait_for_state("serving")
        has_gate = worker.metric("dynamo_backend_admission_engine_request_count") is not None
    assert has_gate == offers.has_admission_gate() == ON_NIGHTLY
    assert has_gate == any("admission gate" in warning for warning in status["warnings"])


@pytest.mark.parametrize(
    ("version", "limit", "is_on"),
    [
        ("1.7.0.dev20261026", None, True),
        ("1.7.0", None, False),
        ("1.7.0", "DYN_BACKEND_ADMISSION_ENGINE_REQUEST_LIMIT", True),
        ("1.7.0", "DYN_BACKEND_ADMISSION_ENGINE_REQUEST_WAITING_LIMIT", True),
    ],
)
def test_a_release_has_its_gate_on_only_with_a_limit(monkeypatch, version, limit, is_on):
    monkeypatch.setattr("dynamo.llm.exceptions.WorkerOverloaded", Exception, raising=False)
    monkeypatch.setattr(offers, "runtime_version", lambda: version)
    if limit:
        monkeypatch.setenv(limit, "64")
    assert offers.has_admission_gate() is is_on


async def test_a_send_blocks_on_a_connection_of_its_own_until_that_is_cut(endpoint, monkeypatch):
    monkeypatch.setattr(connections, "FEWEST_TO_ONE_FRONTEND", 1)
    sent = []
    errors = []

    def flood(sender):
        try:
            while True:
                sender.send({"text": "x" * 100_000})
                sent.append(True)
        except RuntimeError as error:
            errors.append(error)

    async def handler(request, context, response_sender=None):
        await asyncio.to_thread(flood, response_sender)
        yield {}

    def blocked():
        before = len(sent)
        return queues.count_waiting() == 1 and answers.cut_longest(1) and before

    serving = spawn(endpoint.serve(handler, graceful_shutdown=False))
    client = await endpoint.watch()
    await client.wait_for_instances()
    unread = await client.direct({}, endpoint.worker_id)
    queues = connections.SendQueues(engine_port=0)
    answers = connections.StalledAnswers()
    await eventually(lambda: len(sent) > UNBLOCKED_SENDS)
    await eventually(blocked)
    await eventually(lambda: errors)
    assert client_has_gone(errors[0])
    # A cut answer is no success to its caller.
    with pytest.raises(DynamoError), typed_errors(ValueError):
        _ = [chunk async for chunk in unread]
    endpoint.runtime.shutdown()
    await serving


def test_the_runtime_waits_for_a_silent_server_with_the_interpreter_locked(tmp_path):
    program = """
import asyncio, threading, time
from sidecar.dynamo_io.errors import NoAnswer
from sidecar.dynamo_io.runtime import Runtime
from sidecar.dynamo_io.servers import Planes
ticks = []
def tick():
    while not time.sleep(0.01):
        ticks.append(time.monotonic())
async def main():
    threading.Thread(target=tick, daemon=True).start()
    await asyncio.sleep(0.05)
    try:
        Runtime(Planes("etcd", "tcp", "zmq"))
    except NoAnswer:
        await asyncio.sleep(0.05)
        print("locked", max(b - a for a, b in zip(ticks, ticks[1:])) > 1)
asyncio.run(main())
"""
    with socket.create_server(("127.0.0.1", 0)) as silent, Stack(tmp_path) as stack:
        variables = dict.fromkeys(CONNECT_TIMEOUT_VARIABLES, "2")
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        assert "locked True" in python(stack, program, ETCD_ENDPOINTS=url, **variables)


def test_the_log_call_takes_no_fields_and_our_lines_have_the_form_of_its_own(tmp_path):
    program = """
import logging
from sidecar.dynamo_io import logs
logs.configure_logging()
logger = logging.getLogger("sidecar.x")
logger.warning("theirs")
logger.warning("ours", extra={"fields": logs.request_ids("id", {})})
"""
    with pytest.raises(TypeError):
        _core.log_message("info", "text", "module", "file", 1, {"field": "value"})
    with Stack(tmp_path) as stack:
        output = python(stack, program, DYN_LOGGING_JSONL="1")
    theirs, ours = map(json.loads, output.splitlines()[-2:])
    assert ours.keys() - {"request_id"} <= theirs.keys()
    assert [ours[key] == theirs[key] for key in ("level", "target", "log.target")] == [True] * 3


def test_dynamos_downloader_fails_on_a_mirror_that_sends_no_etag(tmp_path):
    program = """
import asyncio
from sidecar.dynamo_io.cards import fetch_model
from sidecar.dynamo_io.errors import DynamoError
try:
    asyncio.run(fetch_model("some/model"))
except DynamoError as error:
    print("refused", error)
"""
    asked = []

    class Mirror(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            listing = {"sha": "0" * 40, "siblings": [{"rfilename": "config.json"}]}
            body = json.dumps(listing).encode()
            self.send_response(200)
            self.send_header("x-repo-commit", listing["sha"])
            self.send_header("content-length", len(body))
            self.end_headers()
            with suppress(OSError):
                self.wfile.write(body)

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as mirror, Stack(tmp_path) as stack:
        threading.Thread(target=mirror.serve_forever, daemon=True).start()
        home = str(tmp_path / "hub")
        url = f"http://127.0.0.1:{mirror.server_port}"
        output = python(stack, program, HF_ENDPOINT=url, HF_HOME=home, HF_HUB_CACHE=home)
        mirror.shutdown()
    assert "refused" in output
    assert any(path.endswith("config.json") for path in asked)


def test_a_later_frontend_lists_endpoints_only_when_asked(tmp_path):
    with Stack(tmp_path) as stack:
        stack.worker()
        url = stack.frontend().wait_ready().url
        assert ("endpoints" in http.get(f"{url}/health").json()) == (not NIGHTLY_FRONTEND)
        assert "dynamo.backend.generate" in listed_endpoints(url)


async def test_a_sibling_is_made_once_since_dynamo_frees_no_endpoint(endpoint):
    assert endpoint.sibling("a") is endpoint.sibling("a") is not endpoint.sibling("b")
