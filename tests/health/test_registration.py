"""Which of several workers with different model cards serves, and when another may take over."""

import asyncio
import os
import shutil

import pytest

from sidecar.worker.membership.conflicts import CardSummary
from tests.support.waiting import eventually, seconds_until


def in_conflict(worker):
    return worker.metric("sidecar_card_conflict") == 1


def with_length(length):
    """Only a length that the operator gives the sidecar can conflict with a shorter one."""
    return {"max_seq_len": length, "sidecar": {"context_length": length}}


async def refused(sim, *role, **options):
    worker = await sim.launch(*role, **options)
    await asyncio.sleep(10)
    assert (worker.state, in_conflict(worker), worker.card) == ("waiting", True, None)
    return worker


@pytest.mark.parametrize(
    ("options", "phrases"),
    [
        (
            with_length(8192),
            ["is 8192 here and 4096 there", "--context-length 4096", "WORKER_SUFFIX"],
        ),
        ({"sidecar": {"endpoint_types": "completions"}}, ["--endpoint-types is completions here"]),
    ],
)
async def test_a_conflict_keeps_the_newcomer_unready_and_names_the_remedy(sim, options, phrases):
    first = await sim.worker("decode")
    worker = await refused(sim, "decode", **options)
    assert [phrase for phrase in [first.name, *phrases] if phrase not in worker.reason] == []
    assert await worker.probes("/ready", "/engine/ready") == [503, 200]
    assert ("card_conflict", worker.name) in await sim.findings()
    assert (first.states, in_conflict(first)) == (["serving"], False)


@pytest.mark.parametrize(
    ("options", "warning"),
    [
        ({"dyn_tool_call_parser": "hermes"}, "--dyn-tool-call-parser is hermes here and unset"),
        ({"dyn_reasoning_parser": "qwen3"}, "keeps the first worker's value"),
        ({"endpoint_types": "completions"}, "is completions here and chat,completions there"),
    ],
)
async def test_a_difference_that_the_frontend_accepts_is_a_warning(sim, options, warning):
    await sim.worker()
    worker = await sim.worker(sidecar=options, guided_backend="xgrammar")
    assert sum(warning in shown for shown in (await worker.status())["warnings"]) == 1


@pytest.mark.parametrize("backend", ["etcd", "kubernetes"])
@pytest.mark.parametrize("ids", [range(100, 200), range(200, 100, -1)], ids=["up", "down"])
async def test_of_workers_that_start_together_the_lowest_id_serves(sim, backend, ids):
    sim.backend, sim.dynamo.ids = backend, iter(ids)
    workers = [await sim.launch(**with_length(length)) for length in (4096, 8192, 2048)]
    await asyncio.sleep(4.5)
    winner, *losers = sorted(workers, key=lambda worker: worker.id)
    assert (sim.routable(), [in_conflict(worker) for worker in losers]) == ([winner.id], [True] * 2)
    await asyncio.sleep(20)
    assert sim.routable() == [winner.id]


async def test_a_worker_that_has_yielded_takes_over_only_after_a_drain_and_a_restart(sim):
    first = await sim.worker()
    second = await refused(sim, **with_length(8192))
    # The frontend holds on to the card of a worker that is only withdrawn.
    first.engine.kill()
    await asyncio.sleep(70)
    assert second.state == "waiting"
    first.terminate()
    assert 60 <= await seconds_until(lambda: second.state == "serving") < 63
    assert (await sim.answers(), in_conflict(second)) == (True, False)


async def test_a_worker_that_has_yielded_joins_a_peer_with_its_own_card_at_once(sim):
    old = await sim.worker()
    waiting = await refused(sim, **with_length(8192))
    old.terminate()
    await old.exits()
    await sim.worker(max_seq_len=8192)
    await waiting.reaches("serving", within=2)


@pytest.mark.parametrize("who", ["the fleet", "all"])
async def test_a_fleet_that_loses_its_leases_keeps_its_place_from_a_mistyped_worker(sim, who):
    good = await sim.start("agg", "agg", step_ms=100)
    mistyped = await refused(sim, sidecar={"context_length": 40})
    # These hold up the fleet's restart.
    streams = [sim.ask(tokens=200, to=worker) for worker in good]
    await asyncio.sleep(1)
    for worker in good + [mistyped] * (who == "all"):
        worker.runtime.shutdown()
    await asyncio.gather(*streams)
    await asyncio.sleep(70)
    assert (await sim.answers(2, [10] * 100), "serving" in mistyped.states) == (True, False)


async def test_with_a_slow_discovery_it_still_sees_its_peers_card_first(sim):
    await sim.worker()
    worker = await sim.launch(max_seq_len=2048)
    worker.host.discovery_round_trip_secs = 0.5
    await eventually(lambda: worker.runtime and (worker.card or in_conflict(worker)), timeout=30)
    assert worker.card is None


async def test_an_engine_with_another_window_gets_a_new_card_after_a_gap(sim):
    worker = await sim.worker()
    await worker.set_taints("slow")
    worker.engine.kill()
    await worker.engine.start(max_seq_len=8000)
    await eventually(lambda: not worker.card)
    # A frontend refuses a card that changes in place.
    assert await seconds_until(lambda: worker.card) > 1.4
    await worker.reaches("serving")
    card = worker.card["runtime_config"]
    assert (card["context_length"], card["taints"]) == (8000, ["slow"])
    setting = (await worker.status())["settings"]["context_length"]
    assert setting == {"value": 8000, "source": "engine"}
    assert await sim.answers(1, [11] * 6000)


@pytest.mark.parametrize("taints", [[1], ["dynamo.topology/zone=x"]])
async def test_taints_that_are_no_text_or_dynamos_own_are_refused(sim, taints):
    worker = await sim.worker()
    with pytest.raises(ValueError, match="taints"):
        await worker.set_taints(*taints)
    assert worker.card["runtime_config"]["taints"] == []


@pytest.mark.parametrize(("role", "other"), [("prefill", "decode"), ("decode", "prefill")])
async def test_a_lone_leg_serves_with_a_warning_and_holds_a_rollout_back(sim, role, other):
    async def warnings():
        return [text for text in (await worker.status())["warnings"] if f"no {other}" in text]

    worker = await sim.worker(role)
    assert await warnings() == []
    await asyncio.sleep(7)
    assert (len(await warnings()), await worker.probes("/ready?after=20")) == (1, [503])
    assert set(await sim.findings()) == {(f"no_{other}", worker.name)}
    await sim.worker(other)
    await asyncio.sleep(2)
    assert (await warnings(), await worker.probes("/ready?after=20")) == ([], [503])
    await asyncio.sleep(20)
    assert await worker.probes("/ready?after=20", "/ready?after=soon") == [200, 400]
    # It holds a rollout back only once.
    sim.workers[-1].terminate()
    await asyncio.sleep(15)
    assert (len(await warnings()), await worker.probes("/ready?after=20")) == (1, [200])
    worker.terminate()
    assert await worker.probes("/ready?after=20") == [503]


async def test_a_topology_that_comes_late_is_waited_for_half_a_minute(sim, tmp_path):
    def variables(domain):
        named = {
            "DYN_TOPOLOGY_MOUNT_PATH": str(tmp_path / "labels"),
            "DYN_KV_TRANSFER_DOMAIN": domain,
        }
        return {"DYN_TOPOLOGY_ENABLED": "true", **named}

    found, lacking = [await sim.launch(variables=variables(name)) for name in ("zone", "rack")]
    await asyncio.sleep(25)
    (tmp_path / "labels").mkdir()
    (tmp_path / "labels/zone").write_text("west\n")
    await found.reaches("serving", within=3)
    assert found.card["runtime_config"]["topology_domains"] == {"zone": "west"}
    assert await lacking.exits(within=6) == 1


@pytest.mark.parametrize(
    ("named", "phrases"),
    [
        (["toy", "toy"], ["the model path is", "copy that worker's --model-path"]),
        (["toy", None], ["serves another model, 'toy'", "--namespace"]),
        (["toy", "other"], ["serves another model, 'toy'", "--namespace"]),
    ],
    ids=["a copy", "a fine-tune under its own path", "another model"],
)
async def test_another_folder_may_hold_other_weights_and_is_refused(sim, tmp_path, named, phrases):
    first, second = ({"served_model_name": name} if name else {} for name in named)
    await sim.worker(sidecar=first)
    copy = shutil.copytree(sim.model, tmp_path / "copy")
    worker = await refused(sim, sidecar=second | {"model_path": copy})
    assert [phrase for phrase in phrases if phrase not in worker.reason] == []


@pytest.mark.parametrize("spelling", ["a slash", "relative", "a link", "the defaults"])
async def test_equal_settings_that_are_spelt_differently_give_the_same_card(
    sim, tmp_path, monkeypatch, spelling
):
    (link := tmp_path / "link").symlink_to(sim.model)
    monkeypatch.chdir(os.path.dirname(sim.model))
    options = {
        "a slash": {"model_path": f"{sim.model}/"},
        "relative": {"model_path": f"./{os.path.basename(sim.model)}"},
        "a link": {"model_path": link},
        "the defaults": {"context_length": 4096, "endpoint_types": "completions, CHAT"},
    }
    first, second = await sim.worker(), await sim.worker(sidecar=options[spelling])
    assert CardSummary.read(second.card) == CardSummary.read(first.card)
    assert (await second.status())["warnings"] == (await first.status())["warnings"]


async def test_speculation_is_on_the_card(sim):
    config = '{"speculative_config": {"decoding_type": "MTP", "num_nextn_predict_layers": 3}}'
    worker = await sim.worker(sidecar={"override_engine_args": config})
    data = worker.card["runtime_config"]["runtime_data"]
    assert data["spec_decode"] == {"nextn": 3, "source": "backend_config", "method": "MTP"}


async def test_a_rollout_is_held_back_until_kubernetes_lists_the_pod(sim):
    sim.backend = "kubernetes"
    worker = await sim.launch()
    worker.host.has_labels = False
    await worker.reaches("serving")
    assert await worker.probes("/ready", "/ready?after=0") == [200, 503]
    worker.host.has_labels = True
    await eventually(sim.routable)
    assert await worker.probes("/ready?after=0") == [200]
