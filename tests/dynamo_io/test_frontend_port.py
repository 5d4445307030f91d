"""A port that we choose for a frontend stays its own until it listens, however busy the host is."""

import subprocess

import pytest

from tests.support.stack import PYTHON, Stack

PROGRAM = """
import asyncio, os, socket
from sidecar.common.tasks import run_until_one_ends, watch_spawned
from sidecar.dynamo_io.cards import Card
from sidecar.tools.up.preflight import free_port
from sidecar.worker.model.private_frontend import PrivateFrontend

def try_to_get(port):
    # The kernel has some 7,000 ports to choose from.
    for _ in range(100_000):
        with socket.create_server(("127.0.0.1", 0)) as server:
            if server.getsockname()[1] == port:
                return server.detach()

async def private():
    frontend = PrivateFrontend()
    await frontend.add(Card("toy", "toy", ("chat",)))
    try_to_get(frontend._port)
    frontend.start()
    assert await frontend.loaded(["toy"], 60)

async def up():
    with socket.create_server(("127.0.0.1", 0)) as preferred:
        port = free_port(preferred.getsockname()[1], "127.0.0.1")
    try_to_get(port)
    socket.create_server(("127.0.0.1", port))

asyncio.new_event_loop().run_until_complete(run_until_one_ends(watch_spawned(), {}()))
os._exit(0)
"""


@pytest.mark.parametrize("frontend", ["private", "up"])
def test_no_other_server_gets_it(tmp_path, frontend):
    with Stack(tmp_path) as stack:
        command = [PYTHON, "-c", PROGRAM.format(frontend)]
        options = {"capture_output": True, "text": True, "timeout": 120}
        done = subprocess.run(command, cwd=tmp_path, env=stack.variables, **options)
    assert done.returncode == 0, done.stderr
