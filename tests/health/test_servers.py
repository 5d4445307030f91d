import pytest

from sidecar.dynamo_io.servers import NatsCheck, unreachable_server
from sidecar.worker.config import parse_config
from tests.support.ports import free_port
from tests.support.services import program
from tests.support.stack import Stack
from tests.support.waiting import eventually


async def test_an_unreachable_server_is_named_without_its_password(monkeypatch):
    port = free_port()
    monkeypatch.setenv("NATS_SERVER", f"nats://user:secret@127.0.0.1:{port}")
    flags = ["--grpc-endpoint=127.0.0.1:1", "--model-path=toy", "--discovery-backend=file"]
    problem = await unreachable_server(parse_config(flags, {}).planes)
    assert str(problem).startswith(f"NATS cannot be reached at 127.0.0.1:{port};")


@pytest.mark.integration
async def test_a_cluster_is_reachable_while_any_member_is(tmp_path, monkeypatch):
    ports, routes = [free_port(), free_port()], [free_port(), free_port()]
    with Stack(tmp_path) as stack:
        members = [
            stack.run(
                "nats",
                [
                    *(program("nats-server", "Debian's nats-server"), "-a=127.0.0.1", f"-p={port}"),
                    *("--cluster_name=test", f"--cluster=nats://127.0.0.1:{route}"),
                    f"--routes=nats://127.0.0.1:{routes[0]}",
                ],
            )
            for port, route in zip(ports, routes, strict=True)
        ]
        await eventually(lambda: all("Route connection created" in m.log for m in members))
        monkeypatch.setenv("NATS_SERVER", f"127.0.0.1:{ports[0]}")
        check = NatsCheck()
        while len(check._cluster) < 2:
            assert await check.problem() is None
        members[0].kill()
        assert await check.problem() is None
        members[1].kill()
        assert "NATS cannot be reached" in await check.problem()
