"""CONTRIBUTING.md's walk through a plain request, against the calls that one really makes."""

import json
import re
import signal
import sys

from tests.support.host import ROOT
from tests.support.traffic import assert_whole_answer
from tests.support.waiting import wait_until

REQUESTS = 300


def test_a_plain_request_crosses_the_files_that_the_guide_names(stack):
    def take_counts():
        worker.sidecar.signal(signal.SIGUSR2)
        wait_until(output.exists, "the counts")
        counts = json.loads(output.read_text())
        output.unlink()
        return counts

    output = stack.folder / "calls.json"
    worker = stack.worker(
        program=(sys.executable, ROOT / "tests/support/counting_calls.py", output)
    )
    frontend = stack.frontend().wait_ready()
    take_counts()
    for _ in range(REQUESTS):
        assert_whole_answer(frontend, 3)
    # What runs on a timer meets only a few of them.
    crossed = {name for name, count in take_counts().items() if count >= 0.9 * REQUESTS}
    walk = (ROOT / "CONTRIBUTING.md").read_text().split("## A request's path")[1].split("\n## ")[0]
    assert crossed == set(re.findall(r"\]\(src/sidecar/(\S+\.py)\)", walk))
    assert len(crossed) <= 12
