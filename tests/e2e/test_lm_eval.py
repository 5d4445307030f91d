"""lm-eval with our model, against `make demo`, beside its own model `hf`."""

import json
import re
import shlex
import subprocess
import sys

import pytest
import yaml

from tests.support.host import ROOT
from tests.support.ports import free_port
from tests.support.real_model import MODEL

pytestmark = [pytest.mark.exhaustive, pytest.mark.timeout(400)]
QUESTIONS = [
    {"text": "The capital of France is", "choices": ["Paris", "Rome", "a big fish"], "gold": 0},
    {"text": "Two and two make", "choices": ["nine", "four", "déjà vu"], "gold": 1},
    {"text": "Snow is", "choices": ["loud", "square", "white and cold"], "gold": 2},
]


def scores_in(folder):
    (path,) = folder.rglob("samples_*.jsonl")
    samples = sorted(map(json.loads, path.read_text().splitlines()), key=lambda s: s["doc_id"])
    pairs = [pair for sample in samples for pair in sample["filtered_resps"]]
    return [float(score) for score, _ in pairs], [greedy for _, greedy in pairs]


def test_the_manuals_command_scores_as_the_hf_model_does(stack):
    folder = stack.folder
    port = free_port()
    recipe = ["make", "--no-print-directory", "--dry-run", f"VENV={sys.prefix}", "demo"]
    recipe.append(f"ARGS=--http-port={port} --base-port={free_port(12)}")
    lines = subprocess.check_output(recipe, cwd=ROOT, text=True).replace("\\\n", "").splitlines()
    demo = stack.run("demo", shlex.split(lines[-1]))
    (folder / "questions.jsonl").write_text("\n".join(map(json.dumps, QUESTIONS)))
    task = {
        "task": "small",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "questions.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": "gold",
        "metric_list": [{"metric": "acc"}],
    }
    (folder / "small.yaml").write_text(yaml.safe_dump(task))

    def evaluate(name, arguments):
        command = [sys.executable, "-m", "sidecar", *arguments, f"--tasks={folder}/small.yaml"]
        command += ["--log_samples", f"--output_path={folder}/{name}"]
        offline = {"HF_DATASETS_CACHE": f"{folder}/{name}-data", "HF_DATASETS_OFFLINE": "1"}
        return stack.run(name, command, **offline)

    own = ["--model=hf", f"--model_args=pretrained={MODEL},dtype=float32", "--device=cpu"]
    theirs = evaluate("hf", ["lm-eval", *own])
    page = (
        (ROOT / "docs/howto/scoring.md")
        .read_text()
        .replace("\\\n", "")
        .replace(":8000", f":{port}")
    )
    demo.wait_for_log("Press Ctrl-C", timeout=300)
    ours = evaluate("ours", shlex.split(re.search(r"\ntrtllm-sidecar (lm-eval.*)--tasks", page)[1]))
    assert (ours.exit_code(300), theirs.exit_code(300)) == (0, 0), ours.log + theirs.log
    (scores, greedy), expected = scores_in(folder / "ours"), scores_in(folder / "hf")
    assert (scores, greedy) == (pytest.approx(expected[0], abs=1e-3), expected[1])
    assert (len(scores), len(set(greedy))) == (9, 2)
    demo.signal()
    assert demo.exit_code() == 0
