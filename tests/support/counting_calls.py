"""Runs the sidecar, and writes how often each of its files was called into: FILE ARGUMENTS."""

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


def count(frame, event, _):
    code = frame.f_code
    # Each item of a generator expression would count as a call.
    if event == "call" and code.co_filename.startswith(SOURCE) and code.co_name != "<genexpr>":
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
