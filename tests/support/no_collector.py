"""The sidecar without Python's cycle collector. On SIGUSR1 it prints what it holds of requests."""

import gc
import json
import os
import signal
import sys
from collections import Counter

from sidecar.cli import main

OF_A_REQUEST = {
    *("Request", "DynamoRequest", "Plan"),
    *("AnswerStream", "PrefillStream", "PushSink", "Constraint", "Handoff"),
    *("_PersistentCall", "_Http2Call", "_GrpcioCall", "UnaryStreamCall"),
}
LARGE = 100_000


def report(*_):
    held = Counter()
    for thing in gc.get_objects():
        if (kind := type(thing).__name__) in OF_A_REQUEST:
            held[kind] += 1
        for inner in gc.get_referents(thing):
            if isinstance(inner, bytes | str) and len(inner) > LARGE:
                held[f"large {type(inner).__name__} in {kind}"] += 1
    # In one write, since the next signal may come as soon as the test has seen a part.
    os.write(1, f"holds: {json.dumps(held)}\n".encode())


if __name__ == "__main__":
    gc.enable = lambda: None
    signal.signal(signal.SIGUSR1, report)
    sys.exit(main())
