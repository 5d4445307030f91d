"""Runs the sidecar, and writes during how many requests each of its files ran: FILE ARGUMENTS."""

import json
import signal
import sys
import threading
from collections import Counter
from pathlib import Path

import sidecar
from sidecar.cli import main

SOURCE = f"{Path(sidecar.__file__).parent}/"
calls = Counter()
# The files that have run since the latest request arrived.
seen = set()


def count(frame, event, _):
    code = frame.f_code
    if event != "call" or not code.co_filename.startswith(SOURCE):
        return
    if code.co_name == "read_request":
        seen.clear()
    if code.co_filename not in seen:
        seen.add(code.co_filename)
        calls[code.co_filename.removeprefix(SOURCE)] += 1


def write_and_reset(*_):
    draft = output.with_suffix(".draft")
    draft.write_text(json.dumps(calls))
    calls.clear()
    draft.rename(output)


if __name__ == "__main__":
    output = Path(sys.argv.pop(1))
    signal.signal(signal.SIGUSR2, write_and_reset)
    threading.setprofile(count)
    sys.setprofile(count)
    main()
