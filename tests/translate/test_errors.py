import grpc
import pytest

from sidecar.openengine.v1 import error_pb2
from sidecar.translate import errors
from tests.support.error_rows import ROWS


@pytest.mark.parametrize(
    "row", [r for r in ROWS if r.fault["kind"] in ("status", "error")], ids=str
)
def test_the_manual_shows_the_table(row):
    kind, code, message, retryable = row.fault.values()
    if kind == "status":
        failure = errors.from_status(code, message)
    else:
        event = error_pb2.EngineError(
            code=f"ERROR_CODE_{code}", message=message, retryable=retryable
        )
        failure = errors.from_event(event)
    assert failure.kind.value == (row.dynamo_error, row.http_status, row.migrates)


def test_every_code_has_a_row():
    def listed(kind):
        return {row.fault["code"] for row in ROWS if row.fault["kind"] == kind}

    assert listed("status") == set(grpc.StatusCode.__members__) - {"OK"}
    assert {f"ERROR_CODE_{code}" for code in listed("error")} == set(error_pb2.ErrorCode.keys())


def test_a_code_from_a_later_schema_is_a_plain_failure():
    assert errors.from_event(error_pb2.EngineError(code=99)).kind is errors.ErrorKind.FAILED


def test_the_engines_text_is_escaped_and_bounded():
    text = str(errors.from_status("INTERNAL", "a\nb\x1b" + "c" * 10**6))
    assert r"a\nb\x1b" in text
    assert len(text) < 600
