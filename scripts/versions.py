"""Runs the tests on the versions that users have. Name cells, or none for all of them.

An install cell puts the wheel into an empty environment outside the checkout, and has the tests
start that copy. A pairing runs the end-to-end tests with a frontend and workers of given Dynamos.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from importlib.metadata import requires
from itertools import product
from pathlib import Path

from sidecar.dynamo_io.offers import TESTED_VERSIONS, runtime_version

ROOT = Path(__file__).parents[1]
OLDEST_PYTHON = "3.10"
# Not every dependency has wheels for the next.
NEWEST_PYTHON = "3.14"
_PIP = ("-m", "pip", "install", "--quiet", "--disable-pip-version-check")
# These start no frontend of their own choice, or are about something other than Dynamo.
_NOT_FOR_PAIRINGS = ("how_tos", "installed", "last_release", "lm_eval", "packaging", "up")


def _run(*command: object) -> None:
    subprocess.run(list(map(str, command)), check=True, cwd=ROOT)


def _pytest(arguments: Sequence[str], **variables: str) -> None:
    command = [sys.executable, "-m", "pytest", "--quiet", "--dist=loadfile", *arguments]
    subprocess.run(command, check=True, cwd=ROOT, env={**os.environ, **variables})


def _lowest() -> list[str]:
    """Each dependency at its lower bound, those of the extras `cpu`, `guided` and `tracing` too."""
    bounds = (re.match(r"([\w-]+).*>=([\d.]+)", line) for line in requires("trtllm-sidecar") or ())
    return [f"{bound[1]}=={bound[2]}" for bound in bounds if bound and "'dev'" not in bound.string]


def _install(folder: Path, python: str | None, extras: str = "", pins: Sequence[str] = ()) -> None:
    home = folder / "environment"
    base = sys.executable
    if python:
        channel = "--override-channels", "--channel=conda-forge"
        _run(
            "micromamba", "create", "-yq", f"--prefix={folder}/python", *channel, f"python={python}"
        )
        base = f"{folder}/python/bin/python"
    _run(base, "-m", "venv", home)
    _run(sys.executable, "-m", "hatchling", "build", "--target=wheel", f"--directory={folder}")
    installed = home / "bin/python"
    _run(installed, *_PIP, f"{next(folder.glob('*.whl'))}{extras}", *pins)
    _run(installed, "-m", "pip", "freeze")
    chosen = [] if extras else ["-k", "not real_model"]
    _pytest([*chosen, "tests/e2e/test_installed.py"], TEST_PYTHON=str(installed))


def runtime_folder(version: str) -> str:
    """To put first on a process's path. The pinned runtime is there already."""
    if version == runtime_version():
        return ""
    folder = Path(sys.prefix, f"dynamo-{version}")
    if not folder.exists():
        _run(sys.executable, *_PIP, "--no-deps", "-t", folder, f"ai-dynamo-runtime=={version}")
    return str(folder)


def _pairing(_: Path, frontend: str, worker: str) -> None:
    left_out = [f"--ignore=tests/e2e/test_{name}.py" for name in _NOT_FOR_PAIRINGS]
    _pytest(
        [
            "-n4",
            "-m",
            "not exhaustive",
            "tests/e2e",
            "tests/dynamo_io",
            "tests/simulation",
            *left_out,
        ],
        PYTHONPATH=runtime_folder(worker),
        TEST_FRONTEND_PATH=runtime_folder(frontend),
    )


_DYNAMOS = {version: "nightly" if "dev" in version else version for version in TESTED_VERSIONS}
CELLS: dict[str, Callable[[Path], None]] = {
    "plain": partial(_install, python=None),
    "newest": partial(_install, python=None, extras="[cpu,guided,tracing]"),
    "lowest": partial(
        _install, python=OLDEST_PYTHON, extras="[cpu,guided,tracing]", pins=_lowest()
    ),
    **{f"python-{v}": partial(_install, python=v) for v in (OLDEST_PYTHON, NEWEST_PYTHON)},
    **{
        f"frontend-{_DYNAMOS[f]}-worker-{_DYNAMOS[w]}": partial(_pairing, frontend=f, worker=w)
        for f, w in product(_DYNAMOS, repeat=2)
    },
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cells", nargs="*", help=", ".join(CELLS))
    names = parser.parse_args().cells or list(CELLS)
    if unknown := set(names) - set(CELLS):
        parser.error(f"no cell {', '.join(unknown)}; use any of {', '.join(CELLS)}")
    results = {}
    for name in names:
        print(f"== {name}", flush=True)
        try:
            with tempfile.TemporaryDirectory(prefix="trtllm-sidecar-") as folder:
                CELLS[name](Path(folder))
            results[name] = "passed"
        except subprocess.CalledProcessError as error:
            results[name] = f"FAILED in {' '.join(error.cmd[:4])}"
    print(*(f"{name}: {result}" for name, result in results.items()), sep="\n")
    return int(set(results.values()) != {"passed"})


if __name__ == "__main__":
    sys.exit(main())
