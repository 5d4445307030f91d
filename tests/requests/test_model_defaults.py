"""The model's own sampling and context length, and those of the peers that a worker joins."""

import json
from pathlib import Path

import pytest

from sidecar.fake_engine import write_toy_model
from sidecar.worker.config import ConfigError
from sidecar.worker.config.model_length import fetch_length

MAKERS = {"temperature": 0.6, "top_k": 20, "top_p": 0.95}


@pytest.fixture
def asks_for(sim, tmp_path):
    def write(**values):
        sim.model = str(write_toy_model(tmp_path / "model"))
        path = Path(sim.model, "generation_config.json")
        path.write_text(json.dumps({"eos_token_id": 2, **values}))

    return write


async def sent(sim, worker, **fields):
    answer = await sim.ask(to=worker, **fields)
    assert answer.error is None
    return worker.engine.inference.record[-1].request


async def sampling_of(sim, worker, **options):
    sampling = (await sent(sim, worker, sampling_options=options)).sampling
    return {field.name: round(value, 3) for field, value in sampling.ListFields()}


@pytest.mark.parametrize("generation", ["1.3", "1.4"])
async def test_the_models_sampling_fills_what_a_request_leaves_unset(
    sim, asks_for, generation, caplog
):
    caplog.set_level("INFO")
    asks_for(**MAKERS)
    worker = await sim.worker(generation=generation)
    assert MAKERS.items() <= (await sampling_of(sim, worker)).items()
    mixed = await sampling_of(sim, worker, temperature=1.5, top_k=-1)
    assert (mixed["temperature"], mixed.get("top_k", 0), mixed["top_p"]) == (1.5, 0, 0.95)
    assert "'temperature': 0.6" in caplog.text


@pytest.mark.parametrize(
    ("wanted", "engine", "options"),
    [
        ({"min_p": 0.1, "repetition_penalty": 1.05}, {"draft_tokens": 2, "generation": "1.3"}, {}),
        ({"top_p": 0, "min_p": "a little", "repetition_penalty": -1}, {}, {}),
        ({"temperature": 0}, {}, {"n": 2}),
    ],
    ids=["speculation", "nonsense", "several greedy choices"],
)
async def test_a_models_value_never_causes_a_refusal(sim, asks_for, wanted, engine, options):
    asks_for(top_k=20, **wanted)
    sampling = await sampling_of(sim, await sim.worker(**engine), **options)
    assert sampling["top_k"] == 20
    assert [name for name in wanted if sampling.get(name) == wanted[name]] == []


async def test_a_worker_samples_as_the_peers_that_it_joins_and_says_so(sim, asks_for):
    asks_for(**MAKERS)
    old = await sim.worker(sidecar={"model_sampling": "false"})
    new = await sim.worker()
    assert await sampling_of(sim, new) == await sampling_of(sim, old)
    assert "top_k" not in await sampling_of(sim, new)
    (warning,) = (await new.status())["warnings"]
    assert "taken --model-sampling false from its peers" in warning


async def test_a_worker_takes_the_shorter_window_of_its_peers_and_a_first_one_the_models(sim):
    old = await sim.worker(max_seq_len=4096)
    new = await sim.worker(max_seq_len=0, chunked_prefill=True)
    assert new.card["runtime_config"]["context_length"] == 4096
    assert "taken --context-length 4096 from its peers" in (await new.status())["warnings"][0]
    for worker in (old, new):
        worker.terminate()
        await worker.exits()
    first = await sim.worker(max_seq_len=0, chunked_prefill=True)
    assert first.card["runtime_config"]["context_length"] == 131_072


@pytest.mark.parametrize(("limit", "choices"), [(None, 1), (4094, 1), (None, 3)])
async def test_a_request_with_no_limit_asks_for_no_more_than_the_cache_holds(sim, limit, choices):
    worker = await sim.worker(kv_blocks=20, tokens_per_block=32, load_metrics=True)
    fields = {"stop_conditions": {"max_tokens": limit}, "sampling_options": {"n": choices}}
    request = await sent(sim, worker, **fields)
    assert 500 < request.stopping.max_tokens * choices <= 638


@pytest.mark.parametrize(
    ("config", "length"),
    [
        ({"max_position_embeddings": 40960}, 40960),
        ({"max_position_embeddings": 1048576}, 131072),
        ({"max_position_embeddings": 64, "text_config": {"max_position_embeddings": 8192}}, 8192),
        ({"n_positions": 1024}, 1024),
    ],
)
def test_the_models_own_length(tmp_path, config, length):
    (tmp_path / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    assert fetch_length(str(tmp_path), None) == length


@pytest.mark.parametrize("text", ["", "{}", "[]"])
def test_a_model_with_no_length_needs_the_flag(tmp_path, text):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(ConfigError, match="pass --context-length"):
        fetch_length(str(tmp_path), None)
