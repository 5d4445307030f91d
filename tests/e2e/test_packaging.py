"""An installed copy serves a request from outside the checkout."""

import re
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def build_wheel(folder):
    """From just the files that the Dockerfile copies."""
    copies = re.findall(r"^COPY (?!--)(.*) \S+$", (ROOT / "deploy/Dockerfile").read_text(), re.M)
    names = " ".join(copies).split()
    assert {f"!{name}" for name in names} <= set((ROOT / ".dockerignore").read_text().split())
    (source := folder / "source").mkdir()
    subprocess.run(["cp", "--recursive", *names, source], cwd=ROOT, check=True)
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", folder, source]
    subprocess.run(build, check=True, capture_output=True)
    return next(folder.glob("*.whl"))


def git_url(_):
    if not (ROOT / ".git").exists():
        pytest.skip("this copy is not a git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.exhaustive
@pytest.mark.parametrize("source", [build_wheel, git_url])
def test_an_installed_copy_serves(stack, source):
    home = stack.folder / "installed"
    venv.create(home)
    python = home / "bin" / "python"
    # The dependencies are borrowed, to save the downloads. A folder added this way does not
    # bring its own .pth files, so the checkout stays out of reach.
    (site := next(home.glob("lib/*/site-packages"))).joinpath("borrowed.pth").write_text(
        sysconfig.get_path("purelib")
    )
    install = ["install", "--no-deps", "--no-build-isolation", "--ignore-installed"]
    subprocess.run([python, "-m", "pip", *install, source(stack.folder)], check=True)
    where = [python, "-c", "import sidecar; print(sidecar.__file__)"]
    assert subprocess.check_output(where, text=True, cwd=home).startswith(str(site))
    assert not (site / "openengine").exists()

    stack.sidecar(stack.engine(), program=[home / "bin" / "trtllm-sidecar"])
    assert stack.frontend().wait_ready().complete([10], max_tokens=2).usage.completion_tokens == 2
