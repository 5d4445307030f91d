"""Workers whose model cards differ, and model files that the frontend cannot load."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.kv import event_options
from tests.support.stack import ON_NIGHTLY, RUST, Stack, with_constants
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
    with Stack(tmp_path_factory.mktemp("fleet")) as stack:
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
    "context length": (
        lambda stack: {"max_seq_len": 8192},
        ["context length is 8192 here and 4096 there", "--context-length 4096", "WORKER_SUFFIX"],
    ),
    "block size": (
        lambda stack: event_options(1),
        ["KV block size is 32 here and 16 there", "--disable-kv-events"],
    ),
    "template": (
        lambda stack: {"sidecar": {"custom_jinja_template": template(stack)}},
        ["chat template is blake3:", "here and none there", "--custom-jinja-template"],
    ),
    "another revision": (
        lambda stack: {"sidecar": {"model_path": copy_of_model(stack, generation_config="{}")}},
        ["checksum of generation_config.json", "use the same files"],
    ),
    "files that only one of them hosts": (
        lambda stack: {"variables": {"DYN_SYSTEM_PORT": "-1"}},
        ["special_tokens_map.json is none here", "DYN_SYSTEM_PORT"],
    ),
    "a copy, which may hold other weights": (
        lambda stack: {"sidecar": {"model_path": copy_of_model(stack)}},
        ["the model path is", "use its --model-path"],
    ),
    "a fine-tune under its own path": (
        lambda stack: {
            "sidecar": {"model_path": copy_of_model(stack)},
            "variables": {"DYN_SERVED_MODEL_NAME": ""},
        },
        ["serves another model, 'toy'", "--namespace"],
    ),
    "another model": (
        lambda stack: {
            "sidecar": {
                "model_path": copy_of_model(stack),
                "served_model_name": "other",
            }
        },
        ["serves another model, 'toy'", "--namespace"],
    ),
}


@pytest.mark.parametrize("name", CONFLICTS)
def test_a_conflict_is_named_and_keeps_the_worker_unready(fleet, newcomer, name):
    options, phrases = CONFLICTS[name]
    worker = newcomer(**options(fleet))
    reason = worker.wait_for_reason(fleet.first.status["worker_id_hex"])["reason"]
    assert [phrase for phrase in phrases if phrase not in reason] == []
    assert [worker.probe(path) for path in ("/ready", "/engine/ready")] == [503, 200]
    assert (worker.sidecar.log.count(reason), len(fleet.cards())) == (1, 1)


def linked(stack):
    (link := stack.folder / "link").symlink_to(stack.model)
    return link


SPELLINGS = {
    "a slash": lambda stack: {"model_path": f"{stack.model}/"},
    "relative": lambda stack: {"model_path": "./toy"},
    "a link": lambda stack: {"model_path": linked(stack)},
    "the defaults": lambda stack: {"context_length": 4096, "endpoint_types": "completions, CHAT"},
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_equal_settings_that_are_spelt_differently_get_traffic(fleet, newcomer, name):
    worker = newcomer(sidecar=SPELLINGS[name](fleet))
    fleet.front.wait_for_workers([worker.engine])
    assert worker.wait_for_state("serving")["warnings"] == []


@pytest.mark.parametrize(
    ("options", "warning"),
    [
        ({"dyn_tool_call_parser": "hermes"}, "--dyn-tool-call-parser is hermes here and unset"),
        ({"dyn_reasoning_parser": "qwen3"}, "keeps the first worker's value"),
        ({"endpoint_types": "completions"}, "is completions here and chat,completions there"),
    ],
)
def test_a_difference_that_the_frontend_accepts_is_a_warning(fleet, newcomer, options, warning):
    worker = newcomer(sidecar=options)
    fleet.front.wait_for_workers([worker.engine])
    (shown,) = (w for w in worker.wait_for_state("serving")["warnings"] if "a peer differs" in w)
    assert (warning in shown, shown in worker.sidecar.log) == (True, True)


def test_a_name_that_is_only_the_path_follows_the_peers_spelling(stack):
    stack.worker().wait_for_state("serving")
    second = stack.worker(sidecar={"model_path": f"{stack.model}/"})
    stack.frontend().wait_for_workers([second.engine])


def test_of_workers_that_start_together_one_kind_serves_and_then_the_other(stack):
    quick = {"program": with_constants(RESTART_SECS=0), "sidecar": {"drain_timeout_secs": 1}}
    workers = [stack.worker(max_seq_len=length, **quick) for length in (4096, 8192, 2048)]
    frontend = stack.frontend()
    while workers:

        def settled():
            statuses = [worker.wait_for_status(bool) for worker in workers]
            waiting = ["conflicts" in status["reason"] for status in statuses]
            serving = [w for w, s in zip(workers, statuses, strict=True) if s["state"] == "serving"]
            assert len(serving) <= 1
            return sum(waiting) == len(workers) - 1 and serving

        (winner,) = wait_until(settled, "all but one to give way")
        frontend.wait_for_workers([winner.engine])
        winner.sidecar.signal()
        assert winner.sidecar.exit_code() == 0
        workers.remove(winner)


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
    like_ours, like_theirs = stack.worker(), stack.worker(max_seq_len=8192)
    frontend.wait_for_workers([ours.engine, like_ours.engine])
    assert "stop the worker that is wrong" in like_ours.wait_for_state("serving")["warnings"][0]
    like_theirs.wait_for_reason("the peers disagree")


def test_a_lone_prefill_warns_that_it_stops_an_aggregated_fleet(stack):
    stack.worker()
    frontend = stack.frontend().wait_ready()
    prefill = stack.worker("prefill")
    prefill.wait_for_status(lambda status: "not even from aggregated" in str(status["warnings"]))
    assert not frontend.answers()
    stack.worker("decode")
    prefill.wait_for_status(lambda status: not status["warnings"])
    frontend.wait_ready()


def test_a_second_kind_of_decode_worker_would_stop_the_model_and_so_stays_out(stack):
    decode = stack.worker("decode")
    decode.wait_for_status(lambda status: "no prefill worker" in str(status["warnings"]))
    stack.worker("prefill")
    frontend = stack.frontend().wait_ready()
    decode.wait_for_status(lambda status: "no prefill worker" not in str(status["warnings"]))
    other = stack.worker("decode", sidecar={"endpoint_types": "completions"})
    other.wait_for_reason("--endpoint-types is completions here")
    assert_whole_answer(frontend)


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
    worker = stack.worker(sidecar={"model_path": folder})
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
def test_an_unusable_folder_stops_start_up_and_the_file_is_named(stack, files, options, message):
    sidecar = stack.sidecar(stack.engine(), model_path=copy_of_model(stack, **files), **options)
    assert sidecar.exit_code(30) == 1
    assert message in sidecar.log
