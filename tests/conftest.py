import os

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("tests.support")
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=200
)
settings.load_profile("seeded")
