import asyncio
import os
import random
import signal
import sys
import time
from unittest import mock

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("tests.support")
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
# The threads of a runtime in this process would write past pytest's capture.
os.environ.setdefault("DYN_LOG", "off")
# PyTorch's threads would spin while they wait for cores that other tests have.
os.environ.setdefault("OMP_NUM_THREADS", "1")

from sidecar.fake_engine import write_toy_model  # noqa: E402
from tests.support.simulation.clock import VirtualLoop  # noqa: E402
from tests.support.simulation.fleet import Simulation  # noqa: E402
from tests.support.stack import Stack  # noqa: E402

# A shell's background job ignores Ctrl-C, and so would every program that a test sends one to.
signal.signal(signal.SIGINT, signal.default_int_handler)
Stack.defaults = {
    # The model's check at start takes a further process. Tests of it pass VERIFIED.
    "DYN_SIDECAR_VERIFY_MODEL": "false",
    # On a busy machine a fake engine really does stall for seconds, as when it imports xgrammar.
    "DYN_SIDECAR_ENGINE_STALL_SECS": "60",
}

settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=30)
settings.register_profile("exhaustive", settings.get_profile("quick"), max_examples=200)
settings.load_profile("quick")

_running = []


def _refuse_processes(event, _):
    if _running and event in ("subprocess.Popen", "os.posix_spawn", "os.fork"):
        pytest.fail("a unit test starts no process; mark this one with pytest.mark.integration")


sys.addaudithook(_refuse_processes)


@pytest.fixture(autouse=True)
def _unit_tests_start_no_process(request):
    _running[:] = [] if request.node.get_closest_marker("integration") else [request.node]
    yield
    _running.clear()


def pytest_itemcollected(item):
    if item.path.parent.name in ("e2e", "deploy", "doctor", "dynamo_io"):
        item.add_marker("integration")


def pytest_asyncio_loop_factories(config, item):
    if "clock" in item.fixturenames:
        return {"virtual": VirtualLoop}
    return {"real": asyncio.new_event_loop}


@pytest.fixture
async def clock(monkeypatch):
    """Puts a test on the virtual clock, which `time.monotonic` then reads too."""
    loop = asyncio.get_running_loop()
    monkeypatch.setattr(time, "monotonic", loop.time)
    random.seed(0)
    return loop


@pytest.fixture(scope="session")
def toy_model(tmp_path_factory):
    return str(write_toy_model(tmp_path_factory.mktemp("toy")))


@pytest.fixture
async def sim(clock, toy_model, monkeypatch, caplog):
    """A fleet in this process. A traceback in a sidecar's log fails the test."""
    ours = ("DYN_", "ETCD_", "KUBERNETES_", "NATS_", "OTEL_")
    variables = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    with mock.patch.dict(os.environ, variables, clear=True):
        async with Simulation(monkeypatch, toy_model) as simulation:
            yield simulation
    assert [record.getMessage() for record in caplog.get_records("call") if record.exc_info] == []
