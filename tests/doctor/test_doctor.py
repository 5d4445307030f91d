"""The fake engine passes, and each kind of broken engine fails the check that is meant for it."""

import json
import socket
from contextlib import AsyncExitStack

import pytest

from sidecar import cli
from sidecar.fake_engine import (
    EngineOptions,
    FakeEngine,
    Fault,
    blocks,
    scheduler,
    server,
    validation,
)
from sidecar.fake_engine.job import Job, Output
from sidecar.fake_engine.scripted import ScriptedSource
from sidecar.fake_engine.spec import Compiler
from sidecar.fake_engine.transceiver import Transceiver
from sidecar.openengine import PING_INTERVAL_SECS
from sidecar.tools.doctor import DoctorRun, basics, client, conformance, handoffs, kv_sources
from sidecar.worker.config import parse_config, values
from tests.support.ports import free_port
from tests.support.stack import OURS, Stack, chosen_transport
from tests.support.tiers import exhaustive_but
from tests.support.waiting import eventually


@pytest.fixture(autouse=True)
def quick_pings(monkeypatch):
    """A hundred times as fast, on both sides."""
    monkeypatch.setattr(conformance, "PING_INTERVAL_SECS", PING_INTERVAL_SECS / 100)
    monkeypatch.setattr(server, "_SERVER_OPTIONS", with_ping_interval(100))


def with_ping_interval(milliseconds):
    name = "grpc.http2.min_ping_interval_without_data_ms"
    return list({**dict(server._SERVER_OPTIONS), name: milliseconds}.items())


def events(ranks=1):
    names = "kv_events_endpoint", "kv_replay_endpoint"
    return {name: f"tcp://127.0.0.1:{free_port(ranks)}" for name in names}


def complete(**options):
    usual = {"transceiver": "python", "load_metrics": True, "guided_backend": "xgrammar"}
    return {**usual, **events(2), "step_ms": 2, **options}


async def examine(*engines, flags=(), prepare=None, with_conformance=False, timeout_secs=60):
    """The rows that are no pass, as {check: (result, text)}, and all the rows."""
    async with AsyncExitStack() as stack:
        first, *rest = [
            await stack.enter_async_context(FakeEngine(EngineOptions(**o))) for o in engines
        ]
        if prepare:
            prepare(first)
        arguments = [f"--grpc-endpoint={first.address}", "--model-path=m", *flags]
        doctor_run = DoctorRun(timeout_secs, with_conformance, lambda _: None)
        decode = values.grpc_endpoint(rest[0].address) if rest else None
        await doctor_run.run(parse_config(arguments, chosen_transport()), decode)
        await eventually(lambda: not first.open_requests)
        rows = doctor_run.rows
        found = {r.check: (r.result, f"{r.detail} {r.remedy}") for r in rows if r.result != "pass"}
        assert all(row.remedy for row in rows if row.result != "pass")
        assert found or not first.scheduler.transceiver.held
        return found, rows


async def test_a_complete_pair_passes_every_check():
    found, rows = await examine(
        complete(dp_size=2, max_num_tokens=2048, chunked_prefill=True, modalities="image"),
        complete(),
        with_conformance=True,
    )
    assert found == {}
    behaviours = {check.__name__.replace("_", " ") for check in conformance.CHECKS}
    expected = {*behaviours, "KV events, rank 1", "handoff", "release", "first logprob"}
    assert expected <= {row.check for row in rows}


@pytest.mark.exhaustive
async def test_an_older_pair_passes_with_warnings():
    older = {
        "generation": "1.3",
        "transceiver": "cpp",
        "single_process": True,
        "max_num_tokens": 2048,
        "step_ms": 2,
    }
    flag = f"--kv-events-endpoint={(sockets := events())['kv_events_endpoint']}"
    found, _ = await examine({**older, **sockets}, older, flags=[flag], with_conformance=True)
    warned = "capabilities", "load", "KV events", "KV events, rank 0", "release", "bad prompts"
    assert {check: result for check, (result, _) in found.items()} == dict.fromkeys(warned, "warn")


async def test_a_server_that_forbids_our_pings_draws_a_warning(monkeypatch):
    monkeypatch.setattr(server, "_SERVER_OPTIONS", with_ping_interval(300_000))
    monkeypatch.setattr(conformance, "CHECKS", [conformance.keepalive])
    found, _ = await examine(complete(), with_conformance=True)
    assert (found["keepalive"][0], "too_many_pings" in found["keepalive"][1]) == ("warn", True)


def setting(**attributes):
    return lambda engine: vars(engine.scheduler).update(attributes)


def faults(*kinds):
    """One for each call. The kind `tokens` with none changes nothing."""
    return lambda engine: [engine.inject(Fault(k) if isinstance(k, str) else k) for k in kinds]


@pytest.mark.parametrize(
    ("options", "prepare", "check", "text"),
    [
        ({"pose": "smg"}, None, "schema", "--grpc-protocol openengine"),
        ({"minimum_client_revision": 2}, None, "schema", "upgrade"),
        ({}, setting(ready=False), "health", "restart"),
        ({}, setting(wedged=True), "generation", "--timeout-secs"),
        ({}, faults(Fault("cut", after_tokens=2)), "generation", "before the answer's end"),
        ({}, faults(Fault("malformed", shape="garbage_bytes")), "generation", "parsing"),
        (
            {},
            faults(*["tokens"] * 5, Fault("malformed", shape="missing_logprob")),
            "logprobs",
            "no logprob",
        ),
    ],
)
async def test_a_broken_engine_fails(options, prepare, check, text):
    found, _ = await examine(complete(**options), prepare=prepare, timeout_secs=3)
    assert (list(found), found[check][0]) == ([check], "fail")
    assert text in found[check][1]


@pytest.mark.parametrize(("damage", "text"), [("one_token", "short"), ("other_cache", "(cached")])
async def test_an_engine_that_answers_wrongly(damage, text):
    found, _ = await examine(complete(), prepare=setting(damage=damage))
    assert (list(found), text in found["answers"][1]) == (["answers"], True)


async def test_a_prefill_engine_that_takes_no_whole_request_is_checked_in_a_pair():
    found, rows = await examine(complete(prefill_only=True), complete(), with_conformance=True)
    assert {check: result for check, (result, _) in found.items()} == {
        "generation": "warn",
        "release": "warn",
    }
    assert "handoff" in {row.check for row in rows}


async def test_an_engine_that_ignores_cancellation(monkeypatch):
    monkeypatch.setattr(basics, "FREED_WITHIN_SECS", 0.1)

    def deafen(engine):
        free = engine.inference._free
        engine.inference._free = lambda s: s.asked.outcome == "cancelled" or free(s)
        engine.scheduler.abort = lambda job: free(engine.inference.streams[job.spec.request_id])

    found, _ = await examine(complete(), prepare=deafen)
    assert list(found) == ["cancellation"]


@pytest.mark.parametrize(
    "fault",
    exhaustive_but(["unreachable", "silent", "no replay", "block size"], "no replay", "block size"),
)
async def test_a_broken_kv_source(monkeypatch, fault):
    monkeypatch.setattr(kv_sources, "_PATIENCE_SECS", 0.3)
    options, nowhere = complete(), f"tcp://127.0.0.1:{free_port()}"
    live = f"--kv-events-endpoint={options['kv_events_endpoint']}"
    flags, text = {
        "unreachable": ([f"--kv-events-endpoint={nowhere}"], "cannot be reached"),
        "silent": ([], "publishes no stored blocks"),
        "no replay": ([live, f"--kv-events-replay-endpoint={nowhere}"], "does not replay"),
        "block size": (["--kv-block-size=16"], "pass --kv-block-size 32"),
    }[fault]
    if fault == "silent":
        monkeypatch.setattr(scheduler.Scheduler, "_publish_kv_events", lambda _: None)
    found, _ = await examine(options, flags=flags)
    assert found["KV events, rank 0"][0] == "fail"
    assert text in found["KV events, rank 0"][1]


@pytest.mark.parametrize(
    ("decode", "check", "result"),
    [
        ({"transceiver": ""}, "limits", "fail"),
        ({"model": "other"}, "agreement", "fail"),
        ({"max_seq_len": 1024}, "agreement", "warn"),
    ],
)
async def test_engines_that_do_not_fit(decode, check, result):
    found, _ = await examine(complete(), complete(**decode))
    assert {name: outcome for name, (outcome, _) in found.items()} == {check: result}


async def test_an_engine_that_works_on_after_a_cancellation(monkeypatch):
    monkeypatch.setattr(client, "FREED_WITHIN_SECS", 0.1)

    def carry_on(engine):
        remove = engine.scheduler.remove
        engine.scheduler.remove = lambda job: job.ended and remove(job)

    found, _ = await examine(complete(), prepare=carry_on)
    assert "keeps its KV blocks" in found["cancellation"][1]


async def test_a_prefill_that_gets_other_work_is_not_blamed(monkeypatch):
    monkeypatch.setattr(client, "FREED_WITHIN_SECS", 0.1)
    release = handoffs.Pair.release

    async def amid_traffic(pair, *arguments):
        await pair.prefill.ask(max_tokens=4000).begun()
        await release(pair, *arguments)

    monkeypatch.setattr(handoffs.Pair, "release", amid_traffic)
    found, _ = await examine(complete(), complete())
    assert (list(found), found["release"][0]) == (["release"], "warn")


async def test_a_slow_engine_draws_only_a_warning(monkeypatch):
    monkeypatch.setattr(conformance, "CHECKS", [conformance.burst])
    monkeypatch.setattr(conformance, "_BURST", 200)
    slow = complete(max_batch_size=1, step_ms=50)
    # The check waits for half of this. A busy host can take seconds of the other half.
    found, _ = await examine(slow, with_conformance=True, timeout_secs=12)
    assert (list(found), found["burst"][0]) == (["burst"], "warn"), found


async def test_a_release_that_frees_nothing(monkeypatch):
    monkeypatch.setattr(client, "FREED_WITHIN_SECS", 0.1)
    monkeypatch.setattr(Transceiver, "_free", lambda *_: None)
    found, _ = await examine(complete(), complete())
    assert list(found) == ["release"]
    assert "--release-handoffs false" in found["release"][1]


async def test_an_engine_that_differs_from_its_source_fails_conformance(monkeypatch):
    acquire = blocks.BlockPool.acquire
    monkeypatch.setattr(blocks.BlockPool, "acquire", lambda p, ids, _, n: acquire(p, ids, "", n))
    monkeypatch.setattr(Output, "_trim", lambda output, _: output._unsent.pop())
    monkeypatch.setattr(ScriptedSource, "detokenizer", lambda _: lambda _: "")
    refusal = validation.executor_refusal
    monkeypatch.setattr(scheduler, "executor_refusal", lambda *a: refusal(*a) and "other words")
    monkeypatch.setattr(Compiler, "compile", lambda _, mode, guide: int(guide != "(a") or fail())
    cancel = Job.cancel
    monkeypatch.setattr(
        Job, "cancel", lambda job: cancel(job) or job.events[-1].ClearField("usage")
    )
    found, _ = await examine(complete(), with_conformance=True)
    assert {check for check, (result, _) in found.items() if result == "fail"} == {
        "stop tokens",
        "stop strings",
        "prompt logprobs",
        "guided decoding",
        "prefix cache",
        "abort",
        "bad prompts",
    }


@pytest.mark.parametrize(("key", "result"), [("k", "pass"), ("other", "fail"), (None, "warn")])
async def test_the_key_for_subagent_affinity(key, result):
    affinity = {"dp_size": 2, "conversation_affinity": True, "auth_key": "k"}
    flags = [f"--subagent-affinity-auth-key={key}"] if key else []
    _, rows = await examine(complete(**affinity), complete(), flags=flags)
    assert [row.result for row in rows if row.check == "subagent affinity"] == [result]


async def test_structural_tags_on_one_engine_of_a_pair_draw_a_warning():
    found, _ = await examine(complete(), complete(guided_backend="llguidance"))
    assert "only one engine has structural tags" in found["agreement"][1]


@pytest.mark.parametrize(
    ("prefill", "text"),
    [
        ({"draft_tokens": 2}, "lets a broken constraint through"),
        ({"generation": "1.3"}, "versions"),
    ],
)
async def test_a_prefill_that_proves_nothing_of_a_constraint_draws_a_warning(prefill, text):
    usual = {"transceiver": "python", "guided_backend": "xgrammar"}
    found, _ = await examine(usual | prefill, usual)
    assert (found["constraints"][0], text in found["constraints"][1]) == ("warn", True)


@pytest.mark.parametrize(
    ("layout", "salted_otherwise", "result", "text"),
    [
        ("python", False, "pass", "the python layout"),
        ("cpp", False, "pass", "the cpp layout"),
        ("cpp", True, "warn", "salted prompts"),
        ("unknown", False, "warn", "cannot heal"),
    ],
)
async def test_the_layout_of_block_hashes(monkeypatch, layout, salted_otherwise, result, text):
    keys = blocks.BlockPool._keys
    if salted_otherwise:
        monkeypatch.setattr(blocks.BlockPool, "_keys", lambda p, ids, salt: keys(p, ids, salt * 2))
    _, rows = await examine(complete(hash_layout=layout))
    (row,) = (row for row in rows if row.check == "block hashes")
    assert (row.result, text in row.detail) == (result, True)


def fail():
    raise RuntimeError("other words")


async def test_a_transfer_that_fails_after_a_cancellation(monkeypatch):
    monkeypatch.setattr(conformance, "CHECKS", [])
    decode = complete(transfers_fail_after_cancel=True)
    found, _ = await examine(complete(), decode, with_conformance=True)
    assert list(found) == ["handoff after cancel"]


SLOW_CHECKS = conformance.keepalive, conformance.burst
QUICK_CHECKS = [check for check in conformance.CHECKS if check not in SLOW_CHECKS]


async def test_speculative_decoding_draws_warnings_and_strands_nothing(monkeypatch):
    monkeypatch.setattr(conformance, "CHECKS", QUICK_CHECKS)
    prefills = []
    found, _ = await examine(
        complete(), complete(draft_tokens=3), prepare=prefills.append, with_conformance=True
    )
    warned = "logprobs", "prompt logprobs", "first logprob", "guided decoding"
    assert {check: result for check, (result, _) in found.items()} == dict.fromkeys(warned, "warn")
    assert not prefills[0].scheduler.transceiver.held


@pytest.mark.parametrize(
    ("prefill", "overrides", "check", "text"),
    [
        ({"max_beam_width": 2}, "{}", "generation", "max_beam_width to 1"),
        ({"pipelined_transfer": True}, "{}", "handoff", "turn that setting off"),
        ({}, '{"max_beam_width": 4}', "engine config", "max_beam_width"),
        ({}, '{"perf_metrics_output_dir": "x"}', "engine config", "port 8001"),
    ],
)
async def test_a_setting_that_breaks_serving_is_named(prefill, overrides, check, text):
    flags = [f"--override-engine-args={overrides}"]
    found, _ = await examine(complete(**prefill), complete(), flags=flags)
    assert (list(found), text in found[check][1]) == ([check], True)


async def test_every_call_is_salted(monkeypatch):
    monkeypatch.setattr(conformance, "CHECKS", QUICK_CHECKS)
    engines = []
    await examine(complete(dp_size=2), complete(), prepare=engines.append, with_conformance=True)
    inference = engines[0].inference
    assert inference.probes
    assert all(call.request.kv.cache_salt for call in (*inference.record, *inference.probes))


async def test_the_true_block_size_is_preferred_to_the_configured_one():
    found, rows = await examine(complete(tokens_per_block=64, configured_block_size=32))
    assert found == {}
    assert "block size 64" in next(row.detail for row in rows if row.check == "limits")


def test_the_command_exits_with_0_on_warnings_and_prints_a_table(tmp_path):
    with Stack(tmp_path) as stack:
        engine = stack.engine().wait_ready()
        doctor = stack.run("doctor", [*OURS, "doctor"], DYN_SIDECAR_GRPC_ENDPOINT=engine.address)
        assert doctor.exit_code() == 0
    assert doctor.log.startswith("PASS  reachability")
    assert doctor.log.endswith("8 pass, 3 warn, 0 fail\n")


def test_a_closed_port_and_a_silent_one_both_fail(capsys, monkeypatch):
    assert 2 * basics.REPLY_SECS < 30
    monkeypatch.setattr(basics, "REPLY_SECS", 0.5)
    monkeypatch.setattr("logging.disable", lambda _: None)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        decode = f"--decode-endpoint=127.0.0.1:{silent.getsockname()[1]}"
        assert (
            cli.run("doctor", [f"--grpc-endpoint=127.0.0.1:{free_port()}", decode, "--json"]) == 1
        )
    report = json.loads(capsys.readouterr().out)
    results = [(row["subject"], row["check"], row["result"]) for row in report["checks"]]
    assert results == [("prefill", "reachability", "fail"), ("decode", "reachability", "fail")]
    assert (report["ok"], "no answer" in report["checks"][1]["detail"]) == (False, True)


async def test_a_kv_cache_that_is_smaller_than_the_context_is_a_warning():
    problems, _ = await examine(complete(kv_blocks=64, max_seq_len=4096))
    result, text = problems["limits"]
    assert (result, "holds 2048 tokens" in text) == ("warn", True)


async def test_an_engine_that_overflows_on_our_least_numbers_is_named(monkeypatch):
    monkeypatch.setattr(conformance, "CHECKS", [conformance.least_numbers])
    # The largest number of 16 bits.
    monkeypatch.setattr("sidecar.fake_engine.job._LARGEST_FLOAT32", 65504)
    found, _ = await examine(complete(), with_conformance=True)
    assert (list(found), "Sampling failed" in found["least numbers"][1]) == (
        ["least numbers"],
        True,
    )


@pytest.mark.parametrize(("allowed", "result"), [("0", "pass"), ("1", "warn")])
async def test_an_engine_that_fetches_private_urls_is_named(monkeypatch, allowed, result):
    monkeypatch.setenv("TRTLLM_MEDIA_ALLOW_PRIVATE_URLS", allowed)
    monkeypatch.setattr(conformance, "CHECKS", [conformance.private_media])
    _, rows = await examine({"modalities": "image", "step_ms": 2}, with_conformance=True)
    assert [row.result for row in rows if row.check == "private media"] == [result]
