import pytest

from sidecar.config import parse_config
from sidecar.lifecycle.runtime import runtime_warning


@pytest.mark.parametrize(
    ("role", "version", "warns"),
    [
        ("decode", "1.6.1", False),
        ("decode", "1.7.0.dev20261026", True),
        ("decode", "1.10.0", True),
        ("prefill", "1.7.0", False),
    ],
)
def test_only_decode_warns_of_a_runtime_that_drops_cancelled_requests(role, version, warns):
    flags = ["--grpc-endpoint=127.0.0.1:1", "--model-path=m", f"--disaggregation-mode={role}"]
    assert bool(runtime_warning(parse_config(flags, {}), version)) == warns
