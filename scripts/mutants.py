"""Shows that the tests catch each fault of tests/mutants.yaml. Name faults, or none for all.

A fault is made in a copy of the source. The unit tests get the first try, since they are quick.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[1]
_OPTIONS = ("-qx", "-n4", "--dist=loadfile", "--no-loadscope-reorder")
_TIERS = ("not integration", "integration and not exhaustive")


def _make_fault(source: Path, right: str, wrong: str) -> None:
    holders = [path for path in source.rglob("*.py") for _ in range(path.read_text().count(right))]
    if len(holders) != 1:
        sys.exit(f"{right!r} stands {len(holders)} times in the source; correct tests/mutants.yaml")
    holders[0].write_text(holders[0].read_text().replace(right, wrong))


def _failing_test(source: Path) -> str | None:
    for marks in _TIERS:
        command = [sys.executable, "-m", "pytest", *_OPTIONS, "-m", marks]
        variables = {**os.environ, "PYTHONPATH": str(source)}
        done = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
        if failure := re.search(r"^FAILED (\S+)", done.stdout, re.MULTILINE):
            return failure[1]
        if done.returncode:
            sys.exit(f"the tests could not run:\n{done.stdout}{done.stderr}")
    return None


def main() -> int:
    faults = yaml.safe_load((ROOT / "tests/mutants.yaml").read_text())
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("faults", nargs="*")
    names = parser.parse_args().faults or list(faults)
    if unknown := set(names) - set(faults):
        parser.error(f"tests/mutants.yaml has no fault {', '.join(unknown)}")
    caught = 0
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            source = Path(shutil.copytree(ROOT / "src", Path(folder, "src")))
            _make_fault(source, **faults[name])
            test = _failing_test(source)
        print(f"{name}: {test or 'NOT CAUGHT'}", flush=True)
        caught += bool(test)
    print(f"{caught} of {len(names)} caught")
    return int(caught < len(names))


if __name__ == "__main__":
    sys.exit(main())
