import os

from hypothesis import settings

os.environ.setdefault("GRPC_VERBOSITY", "ERROR")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=200
)
settings.load_profile("seeded")
