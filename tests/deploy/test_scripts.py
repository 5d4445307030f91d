import re
import shlex
import subprocess
import sys

from sidecar.cli import doctor, up
from sidecar.cli.arguments import flags_of
from tests.support.host import ROOT
from tests.support.services import program


def test_shellcheck_passes_the_scripts_and_a_dry_run(tmp_path):
    dry_run = [sys.executable, "-m", "sidecar", "up", "m", "--disagg", "--kv-routing", "--dry-run"]
    (script := tmp_path / "stack.sh").write_bytes(subprocess.check_output(dry_run))
    scripts = [*(ROOT / "launch").iterdir(), ROOT / ".ci/run", script]
    subprocess.run([program("shellcheck", "Debian's shellcheck"), *scripts], check=True)


def test_the_manual_has_every_flag_of_up_and_doctor():
    manual = (ROOT / "docs/deployment.md").read_text() + (ROOT / "docs/doctor.md").read_text()
    flags = {*flags_of(up.parser()), *flags_of(doctor.parser())} - {"-h", "--help"}
    assert flags <= set(re.findall(r"`(--[\w-]+)", manual))


def test_each_up_command_in_the_manual_is_accepted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "engine.yaml").touch()
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    text = "".join(page.read_text() for page in pages).replace("\\\n", "")
    commands = re.findall(r"^trtllm-sidecar up (.*)", text, re.MULTILINE)
    assert len(commands) > 3
    for command in commands:
        assert up.main([*shlex.split(command, comments=True), "--dry-run"]) == 0
