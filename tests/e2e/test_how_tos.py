"""The commands of the first run and the guides, but for their ports and models."""

import json
import re
import textwrap

import pytest

from sidecar.fake_engine import write_toy_model
from tests.e2e.test_up import host  # noqa: F401
from tests.support.collector import running_collector
from tests.support.host import ROOT
from tests.support.pods import AI_DYNAMO
from tests.support.ports import free_port
from tests.support.services import program
from tests.support.stack import VERIFIED

pytestmark = pytest.mark.timeout(400)

_PAGES = ("first-run", "howto/fleet", "howto/monitoring")
PAGE = "".join((ROOT / f"docs/{name}.md").read_text() for name in _PAGES)
BLOCKS = {
    section.partition("\n")[0]: list(map(textwrap.dedent, blocks))
    for section in PAGE.split("\n## ")
    if (blocks := re.findall(r"```bash\n(.*?) *```", section, re.DOTALL))
}
HELPERS, WITH_GPUS, WITHOUT_GPUS = BLOCKS.pop("Before you start")
ON_ONE_HOST = ("Serve a model", "Split prefill from decode")
OWN_FLEET = list(BLOCKS)[3:7]


@pytest.fixture
def follow(host):  # noqa: F811
    def run(*titles, set_up=WITH_GPUS, collector=None):
        """Gives what each guide printed."""
        program("jq", "Debian's jq")
        guides = ["".join(BLOCKS[title]) + "echo; echo =====\n" for title in titles]
        script = "".join(["set -e -o pipefail\n", HELPERS, set_up, *guides])
        ports = {"8000": host.http_port, "4317": collector}
        script = re.sub(
            r"\b(8000|808\d|3000\d|23[78]\d|4317)\b",
            lambda match: str(ports.setdefault(match[0], free_port())),
            script,
        )
        own_ports = f"--http-port {host.http_port} --base-port {host.base_port}"
        script = script.replace('up "$MODEL"', f'up "$MODEL" {own_ports}')
        script = script.replace("Qwen/Qwen3-0.6B", host.stack.model)
        script = script.replace("Qwen/Qwen3-1.7B", str(write_toy_model(folder / "other")))
        (folder / "guide.sh").write_text(script)
        variables = (
            host.variables
            | VERIFIED
            | {"PYTHONPATH": f"{host.variables['PYTHONPATH']}:{AI_DYNAMO}"}
        )
        shell = host.stack.run("guide", ["sh", "-c", "exec bash guide.sh > printed"], **variables)
        assert shell.exit_code(300) == 0, (folder / "printed").read_text() + shell.log[-3000:]
        return (folder / "printed").read_text().split("=====\n")[:-1]

    folder = host.stack.folder
    return run


def test_every_guide_with_commands_is_followed_here():
    others = {*ON_ONE_HOST, "See KV routing work", "Trace requests with OTLP"}
    assert set(BLOCKS) == {*OWN_FLEET, *others}


@pytest.mark.exhaustive
def test_a_gpu_host(follow, host):  # noqa: F811
    printed = "".join(follow(*ON_ONE_HOST))
    assert '"finish_reason": "length"' in printed
    assert len(set(re.findall(r'"(?:prefill|decode)_worker_id": "(\d+)', printed))) == 2
    assert [engine["gpus"] for engine in host.engines()] == ["0", "1,2"]


@pytest.mark.exhaustive
def test_an_own_fleet_gains_a_worker_a_model_and_a_new_sidecar(follow):
    program("etcd", "Debian's etcd-server")
    if not AI_DYNAMO.is_dir():
        pytest.skip("ai-dynamo is not installed; `make test` does that")
    first, added, two_models, upgraded = follow(*OWN_FLEET)
    assert (len(re.findall("agg +serving", first)), "No findings" in first) == (1, True)
    assert added.split()[-1] == "2"
    assert len(set(re.findall(r'(?m)^"(.*)"$', two_models))) == 2
    assert len(re.findall("agg +serving", upgraded)) == 3
    old_id = re.search(r"(\w+) +agg +serving ", first)[1]
    assert (old_id in upgraded, '"finish_reason": "length"' in upgraded) == (False, True)


def test_kv_routing_without_a_gpu(follow):
    (printed,) = follow("See KV routing work", set_up=WITHOUT_GPUS)
    lines = [json.loads(line) for line in printed.splitlines() if line.startswith("[")]
    assert len({worker for worker, _ in lines}) == 1
    assert [(usage or {}).get("cached_tokens", 0) for _, usage in lines] == [0, 480, 480]


@pytest.mark.exhaustive
def test_the_frontends_and_the_workers_spans_reach_a_collector(follow):
    with running_collector() as collector:
        follow("Trace requests with OTLP", collector=collector.port)
    trace = re.search(r"traceparent: 00-(\w+)", PAGE)[1]
    spans = re.findall(r"^\| `(.*?)` \|", PAGE.partition("## Trace requests")[2], re.MULTILINE)
    assert {name for name in spans if not collector.named(name, trace)} == {"engine.kv_transfer"}
