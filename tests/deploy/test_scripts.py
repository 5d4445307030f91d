import os
import re
import shlex
import subprocess
import sys

from sidecar.cli import doctor, flags_of, status, up
from tests.support.host import ROOT
from tests.support.services import program


def test_shellcheck_passes_the_scripts_and_a_dry_run(tmp_path):
    dry_run = [sys.executable, "-m", "sidecar", "up", "m", "--disagg", "--kv-routing", "--dry-run"]
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run(dry_run, env=offline, capture_output=True, text=True, check=True)
    assert ("max_seq_len" in done.stdout, "engine chooses max_seq_len" in done.stderr) == (
        False,
        True,
    )
    (script := tmp_path / "stack.sh").write_text(done.stdout)
    scripts = [*(ROOT / "launch").iterdir(), *ROOT.glob("deploy/**/*.sh"), ROOT / ".ci/run", script]
    subprocess.run([program("shellcheck", "Debian's shellcheck"), *scripts], check=True)


def test_the_manual_has_every_flag_of_each_command():
    manual = (ROOT / "docs/reference/commands.md").read_text()
    flags = {f for c in (up, status, doctor) for f in flags_of(c.parser())} - {"-h", "--help"}
    assert flags <= set(re.findall(r"`(--[\w-]+)", manual))


def test_each_up_command_in_the_manual_is_accepted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sidecar.tools.up.fetch_length", lambda *_: 40960)
    (tmp_path / "engine.yaml").touch()
    pages = [ROOT / "README.md", ROOT / "docs/reference/commands.md", ROOT / "docs/howto/tools.md"]
    text = "".join(page.read_text() for page in pages).replace("\\\n", "")
    commands = re.findall(r"^trtllm-sidecar up (.*)", text, re.MULTILINE)
    assert len(commands) > 3
    for command in commands:
        assert up.main([*shlex.split(command, comments=True), "--dry-run"]) == 0


def test_trivy_passes_the_dockerfile_and_not_one_that_runs_as_root(tmp_path):
    def lint(text):
        (tmp_path / "Dockerfile").write_text(text)
        offline = ["--skip-check-update", "--skip-version-check", "--disable-telemetry"]
        options = [
            *offline,
            "--cache-dir=cache",
            "--exit-code=1",
            "--misconfig-scanners=dockerfile",
        ]
        command = [program("trivy", "conda-forge's trivy"), "config", *options, "Dockerfile"]
        return subprocess.run(command, cwd=tmp_path).returncode

    dockerfile = (ROOT / "deploy/Dockerfile").read_text()
    assert (lint(dockerfile), lint(dockerfile.replace("USER 1000:1000", ""))) == (0, 1)
