import grpc
import pytest

from sidecar.fake_engine.scripted import ScriptedSource
from sidecar.openengine.v1 import error_pb2
from sidecar.worker.translate import errors
from tests.support.error_rows import KNOWN_ROWS, ROWS


@pytest.mark.parametrize(
    "row", [r for r in ROWS + KNOWN_ROWS if r.fault["kind"] in ("status", "error")], ids=str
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
    for name in ("dynamo_error", "http_status", "migrates"):
        assert getattr(failure.kind, name) == getattr(row, name)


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


@pytest.mark.parametrize(
    ("text", "after_tokens"),
    [
        ("Guided decoding error: Request 7 at slot 0 failed to accept last new token: 9.", False),
        (
            "Guided decoding error: [10:00:00] /project/cpp/grammar_matcher.cc:9: Check failed",
            False,
        ),
        ("Guided decoding error: CUDA error: out of memory", False),
        ("Guided decoding error: LLGuidance matcher error: token does not fit", True),
        ("Error in kv cache transfer for generation requests", False),
    ],
)
def test_an_engine_bug_stays_a_500_and_allows_no_release(text, after_tokens):
    error = errors.from_status("INTERNAL", text, after_tokens=after_tokens)
    assert (error.kind.http_status, error.before_transfer) == (500, False)


@pytest.mark.parametrize(
    ("code", "text", "status"),
    [
        ("INTERNAL", "min_p is not supported with one-model speculative decoding.", 400),
        ("INTERNAL", "min_p requires advanced_sampling_mode full with speculative decoding", 400),
        ("INTERNAL", "bad_words are not supported with tree speculative decoding", 400),
        ("INTERNAL", "MTP returns only the sampled token's logprob", 400),
        ("INTERNAL", "logprobs are not supported with relaxed acceptance", 400),
        ("INTERNAL", "`max_tokens` (0) must be greater than 0", 400),
        ("INTERNAL", "Assertion failed: !mInputTokenIds.empty()", 400),
        ("INTERNAL", "Assertion failed: repetitionpenalty.value() > 0.f", 400),
        ("INTERNAL", "illegal memory access in speculative decoding", 500),
        ("UNAVAILABLE", "Executor submission queue is full", 529),
        ("UNAVAILABLE", "Connection refused", 503),
        ("UNIMPLEMENTED", "the reply is not gRPC: HTTP status b'404', content type b''", 503),
        ("UNIMPLEMENTED", "Received http2 header with status: 404", 503),
        ("UNIMPLEMENTED", "", 503),
        ("UNIMPLEMENTED", "LoRA selection is not supported", 400),
    ],
)
def test_errors_are_known_by_their_family(code, text, status):
    assert errors.from_status(code, text).kind.http_status == status


def test_a_constraint_cannot_pass_for_another_error():
    text = "Guided decoding error: /cpp/regex_converter.cc:1: Token ID out of range"
    assert not errors.from_status("INTERNAL", text).before_transfer


@pytest.mark.parametrize(
    ("mode", "guide"),
    [
        ("json_schema", '{"type": "strng"}'),
        ("json_schema", "{"),
        ("json_schema", '{"type": "object", "required": [1]}'),
        ("json_schema", '{"type": "string", "pattern": "(?<=a)b"}'),
        ("regex", "(a"),
        ("regex", "a{3,1}"),
        ("ebnf_grammar", "root ::= x"),
        ("structural_tag", "{"),
        ("structural_tag", '{"type": "structural_tag", "format": {"type": "x"}}'),
    ],
)
def test_what_real_xgrammar_cannot_compile_is_a_400_without_its_source_line(mode, guide):
    with pytest.raises(RuntimeError) as raised:
        ScriptedSource(16).compiler.compile(mode, guide)
    error = errors.from_status("INTERNAL", f"Guided decoding error: {raised.value}")
    assert error.kind.http_status == 400
    assert str(raised.value).strip()[-12:-1] in str(error)
    assert ".cc" not in str(error)
    assert "Check failed" not in str(error)
