import logging

import pytest

from sidecar.dynamo_io.logs import RepeatLimit, passes_filter


def record(at, lineno=1, **fields):
    return logging.makeLogRecord(
        {"levelno": logging.WARNING, "created": at, "lineno": lineno, **fields}
    )


def test_a_repeated_fault_is_limited_and_counted_without_hiding_others():
    limit = RepeatLimit()
    assert sum(limit.admit(record(at=100)) is not None for _ in range(50)) == 5
    assert limit.admit(record(at=101, lineno=2)) == limit.admit(record(at=101, always=True)) == ""
    assert limit.admit(record(at=111)) == " (45 such lines were left out)"


@pytest.mark.parametrize(
    ("directives", "lowest"),
    [
        ("", "info"),
        ("error", "error"),
        ("error, sidecar=DEBUG", "debug"),
        ("sidecar.worker.requests=warn,sidecar=debug,dynamo=error", "warn"),
    ],
)
def test_our_own_json_lines_follow_dyn_log(directives, lowest):
    levels = ["debug", "info", "warn", "error"]
    passing = [
        name for name in levels if passes_filter(directives, "sidecar.worker.requests.x", name)
    ]
    assert passing == levels[levels.index(lowest) :]
