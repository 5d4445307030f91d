"""This version, and the last release from the repository's history."""

import re
import subprocess
import sys

import pytest

from tests.support.host import ROOT

LAST_RELEASE = "16991ac"
VERSION = re.search(r'(?m)^version = "(.*)"', (ROOT / "pyproject.toml").read_text())[1]


def install_release(folder):
    """Gives the last release's command. It shares our dependencies, and nothing else."""
    archive = ["git", "-C", ROOT, "archive", f"--output={folder}/source.tar", LAST_RELEASE]
    if subprocess.run(archive).returncode:
        pytest.skip(f"this checkout lacks the commit {LAST_RELEASE}; fetch the whole history")
    options = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation"]
    install = [sys.executable, "-m", "pip", "install", *options, f"--target={folder}/installed"]
    subprocess.run([*install, folder / "source.tar"], check=True)
    python = ("env", f"PYTHONPATH={folder}/installed", sys.executable)
    origin = subprocess.check_output([*python, "-c", "import sidecar; print(sidecar.__file__)"])
    assert origin.decode().startswith(str(folder))
    return (*python, "-m", "sidecar")
