import importlib.util
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def schema(*args):
    command = [sys.executable, ROOT / "scripts/schema.py", *args]
    return subprocess.run(command, capture_output=True, text=True)


def edit(path, old, new):
    text, count = re.subn(old, new, path.read_text())
    assert count
    path.write_text(text)


@pytest.fixture
def copy(tmp_path):
    for folder in ("proto", "src/sidecar/openengine/v1"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    return tmp_path


@pytest.mark.integration
def test_pins_and_stubs_are_current():
    result = schema("check")
    assert result.returncode == 0, result.stderr


@pytest.mark.integration
def test_a_comment_changes_the_checksum_but_not_the_wire(copy):
    edit(copy / "proto/openengine/v1/error.proto", "// New values", "// More values")
    assert schema("--root", copy, "check").stderr.startswith("stale: proto/SHA256SUMS.")
    assert "wire-identical" in schema("compare", copy).stdout


@pytest.mark.integration
def test_a_renumbered_field_fails_both_commands(copy):
    edit(copy / "proto/openengine/v1/error.proto", "retryable = 3", "retryable = 4")
    stale = schema("--root", copy, "check").stderr
    assert "error_pb2.py" in stale
    assert "WIRE_FINGERPRINT" in stale
    compared = schema("compare", copy)
    assert compared.returncode == 1
    assert "+field openengine.v1.EngineError 4 retryable" in compared.stderr


@pytest.mark.integration
def test_an_edited_stub_is_stale(copy):
    edit(copy / "src/sidecar/openengine/v1/kv_pb2.pyi", "session_id", "session")
    assert "kv_pb2.pyi" in schema("--root", copy, "check").stderr


@pytest.mark.integration
def test_compare_explains_a_wrong_folder(tmp_path):
    assert "Name an OpenEngine checkout" in schema("compare", tmp_path).stderr


def test_no_top_level_openengine_package():
    assert importlib.util.find_spec("openengine") is None
