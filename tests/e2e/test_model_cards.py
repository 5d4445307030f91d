"""Workers whose model cards differ, and model files that the frontend cannot load."""

import json
import shutil
from pathlib import Path

import pytest

from sidecar.worker.config import parse_config
from sidecar.worker.model import prepare_model
from sidecar.worker.model.sources import ModelUnusable
from tests.support.command_lines import flags
from tests.support.kv import event_options
from tests.support.stack import ON_NIGHTLY, RUST, VERIFIED, Stack
from tests.support.tiers import exhaustive_but
from tests.support.traffic import assert_whole_answer
from tests.support.waiting import wait_until


def copy_of_model(stack, **changed_files):
    folder = Path(shutil.copytree(stack.model, stack.folder / f"copy-{len(stack.processes)}"))
    for name, text in changed_files.items():
        (folder / f"{name}.json").unlink(missing_ok=True)
        if text is not None:
            (folder / f"{name}.json").write_text(text)
    return folder


def template(stack):
    (path := stack.folder / "chat.jinja").write_text("{{ messages[0].content }}")
    return path


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """One worker of the model `toy`, which every newcomer meets."""
    with Stack(tmp_path_factory.mktemp("fleet"), **VERIFIED) as stack:
        Path(stack.model, "special_tokens_map.json").write_text("{}")
        stack.variables["DYN_SERVED_MODEL_NAME"] = "toy"
        stack.first = stack.worker()
        stack.front = stack.frontend(model="toy").wait_ready()
        yield stack


@pytest.fixture
def newcomer(fleet):
    started = []

    def start(*role, **options):
        started.append(fleet.worker(*role, **options))
        return started[-1]

    yield start
    for worker in started:
        worker.sidecar.signal()
        worker.sidecar.exit_code()
        worker.engine.kill()
    assert fleet.first.state_changes == ["serving"]


# For each: how the newcomer is started, and what its reason must hold.
CONFLICTS = {
    "block size": (
        lambda stack: event_options(1),
        ["KV block size is 32 here and 16 there", "--disable-kv-events"],
    ),
    "template": (
        lambda stack: {"sidecar": {"custom_jinja_template": template(stack)}},
        ["chat template is blake3:", "here and blake3:", "--custom-jinja-template"],
    ),
    "another revision": (
        lambda stack: {"sidecar": {"model_path": copy_of_model(stack, generation_config="{}")}},
        ["checksum of generation_config.json", "use the same model files"],
    ),
    "files that only one of them hosts": (
        lambda stack: {"variables": {"DYN_SYSTEM_PORT": "-1"}},
        ["special_tokens_map.json is none here", "DYN_SYSTEM_PORT"],
    ),
}


@pytest.mark.parametrize("name", exhaustive_but(CONFLICTS, "block size", "another revision"))
def test_a_conflict_is_named_and_keeps_the_worker_unready(fleet, newcomer, name):
    options, phrases = CONFLICTS[name]
    worker = newcomer(**options(fleet))
    reason = worker.wait_for_reason(fleet.first.status["worker_id_hex"])["reason"]
    assert [phrase for phrase in phrases if phrase not in reason] == []
    assert [worker.probe(path) for path in ("/ready", "/engine/ready")] == [503, 200]
    assert len(fleet.cards()) == 1


def test_another_spelling_of_the_path_and_other_parsers_get_traffic(fleet, newcomer):
    (link := fleet.folder / "link").symlink_to(fleet.model)
    parsers = {"dyn_tool_call_parser": "hermes", "dyn_reasoning_parser": "qwen3"}
    workers = [
        newcomer(sidecar={"model_path": link, **parsers}),
        newcomer(sidecar={"endpoint_types": "completions"}),
    ]
    fleet.front.wait_for_workers([worker.engine for worker in workers])


@pytest.mark.skipif(ON_NIGHTLY, reason="its Rust sidecar names another block size")
def test_a_newcomer_that_does_not_compare_cards_displaces_nobody_and_keeps_nobody_out(stack):
    ours = stack.worker()
    frontend = stack.frontend().wait_ready()
    for _ in range(2):
        stack.worker(program=RUST, max_seq_len=8192)
    wait_until(lambda: len(stack.cards()) == 3, "their cards")
    frontend.wait_for_log("Rejected incompatible workers")
    ours.engine.post("condition", ready=False)
    ours.wait_for_state("withdrawn")
    ours.engine.post("condition")
    ours.wait_for_state("serving")
    like_ours, like_theirs = stack.worker(), stack.worker(sidecar={"context_length": 8192})
    frontend.wait_for_workers([ours.engine, like_ours.engine])
    assert (
        "stop the workers with the wrong card" in like_ours.wait_for_state("serving")["warnings"][0]
    )
    like_theirs.wait_for_reason("the peers disagree")


def test_a_lone_prefill_stops_an_aggregated_fleet_as_its_warning_says(stack):
    stack.worker()
    frontend = stack.frontend().wait_ready()
    stack.worker("prefill")
    wait_until(lambda: not frontend.answers(), "the frontend to refuse")
    stack.worker("decode")
    frontend.wait_ready()


def capacities(stack):
    cards = [card["card_json"] for card in stack.cards()]
    return sorted((c["kv_cache_block_size"], c["runtime_config"]["total_kv_blocks"]) for c in cards)


def test_the_cards_capacity_is_the_engines_in_any_block_size(stack):
    alone = stack.worker(kv_blocks=100)
    alone.wait_for_state("serving")
    assert capacities(stack) == [(16, 200)]
    alone.sidecar.signal()
    alone.sidecar.exit_code()
    # A card with the engine's own size, as the Rust sidecar registers it after 1.6.1.
    first = stack.worker(kv_blocks=100, **event_options(1))
    first.wait_for_state("serving")
    second = stack.worker(kv_blocks=30, tokens_per_block=64)
    stack.frontend().wait_for_workers([first.engine, second.engine])
    assert capacities(stack) == [(32, 60), (32, 100)]


def test_a_base_model_serves_completions_and_says_that_chat_is_off(stack):
    folder = copy_of_model(stack, tokenizer_config=json.dumps({"eos_token": "</s>"}))
    worker = stack.worker(sidecar={"model_path": folder}, variables=VERIFIED)
    frontend = stack.frontend(model=str(folder)).wait_ready()
    assert_whole_answer(frontend)
    status = worker.wait_for_state("serving")
    assert status["settings"]["endpoint_types"] == {"value": ["completions"], "source": "model"}
    assert "chat is off" in status["warnings"][0]


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        ({"tokenizer": None}, {}, "has no tokenizer.json"),
        ({"tokenizer": "version https://git-lfs"}, {}, "tokenizer.json: expected value"),
        ({"config": None}, {}, "unable to extract config.json"),
        ({"tokenizer_config": '{"chat_template": "{% for"}'}, {}, "tokenizer_config.json or chat_"),
        ({"tokenizer_config": None}, {"endpoint_types": "chat"}, "has no chat template"),
    ],
)
async def test_the_file_that_makes_a_folder_unusable_is_named(stack, files, options, message):
    given = flags(grpc_endpoint="127.0.0.1:1", model_path=copy_of_model(stack, **files), **options)
    with pytest.raises(ModelUnusable, match=message):
        await prepare_model(parse_config(given, {}))
