"""The ports that `up` chooses by itself."""

import socket

import pytest

from sidecar.cli.up import read_launch
from sidecar.fake_engine import write_toy_model
from sidecar.tools.up import preflight
from sidecar.worker.config import ConfigError
from tests.support.ports import free_port


@pytest.fixture
def plan(tmp_path, monkeypatch):
    monkeypatch.setattr(preflight, "DEFAULT_HTTP_PORT", free_port())
    monkeypatch.setattr(preflight, "DEFAULT_BASE_PORT", free_port(12))
    arguments = [str(write_toy_model(tmp_path / "toy")), "--engine=scripted", "--http-port=0"]

    def make(*flags):
        launch = read_launch([*arguments, *flags])
        return preflight.Preflight(launch).plan(tmp_path)

    return make


def ports_of(plan):
    return {plan.launch.http_port, *(port for worker in plan.workers for port in worker.ports())}


def test_two_that_start_together_choose_different_ports(plan):
    first, second = plan(), plan()
    assert first.launch.http_port == preflight.DEFAULT_HTTP_PORT
    assert not ports_of(first) & ports_of(second)


def test_the_frontends_port_is_free_on_its_own_host(plan):
    with socket.create_server(("127.0.0.2", preflight.DEFAULT_HTTP_PORT)):
        port = plan("--http-host=127.0.0.2").launch.http_port
    assert port != preflight.DEFAULT_HTTP_PORT


def test_a_host_that_is_not_this_one_is_named(plan):
    with pytest.raises(ConfigError, match=r"cannot listen on 192\.0\.2\.1 .* or --http-host"):
        plan("--http-host=192.0.2.1")
