import os

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("tests.support")
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
# PyTorch's threads would spin while they wait for cores that other tests have.
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=200
)
settings.load_profile("seeded")
