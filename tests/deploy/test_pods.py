"""Each worker pod's own commands, variables, probes and hook, with no control plane."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from tests.support.manifests import gpus_patch, pods_of, render, workers_of, write_overlay
from tests.support.pods import Machine, Pod
from tests.support.stack import Stack
from tests.support.waiting import wait_until


@pytest.fixture
def stack(tmp_path):
    with Stack(tmp_path) as stack:
        yield stack


def pods_for(stack, components=(), files=None, patches=(), **variables):
    settings = {"MODEL": stack.model}
    overlay = stack.folder / "overlay"
    objects = render(
        write_overlay(overlay, "bases/operator", components, settings, files, patches=patches)
    )
    machine = Machine(stack, objects)
    return [Pod(machine, pod, name, **variables) for name, pod in workers_of(objects).items()]


def test_each_role_has_its_own_config_and_gpus_and_its_hook_drains_an_open_stream(stack):
    files = {
        "engine.yaml": "enable_iter_perf_stats: true\nenable_attention_dp: false",
        "decode.yaml": "enable_attention_dp: true",
    }
    patches = [gpus_patch("prefill", 2), gpus_patch("worker", 4)]
    components = ["disaggregated", "kv-routing", "multi-gpu"]
    prefill, decode = pods = [pod.run() for pod in pods_for(stack, components, files, patches)]
    for pod, gpus, attention_dp in ((prefill, 2, False), (decode, 4, True)):
        config = yaml.safe_load((pod.volumes["generated"] / "engine.yaml").read_text())
        assert config["enable_iter_perf_stats"]
        assert (config["tensor_parallel_size"], config["enable_attention_dp"]) == (
            gpus,
            attention_dp,
        )
        assert f"localhost:{gpus}\n-n\n{gpus}\n" in (pod.home / "mpirun").read_text()
        assert "relaying KV events" in pod.processes["runtime"].log
    ranks = {c["worker_type"]: c["runtime_config"]["data_parallel_size"] for c in cards_of(stack)}
    assert ranks == {"prefill": 1, "decode": 4}

    frontend = stack.frontend(router_mode="kv").wait_ready()
    usage = {"stream": True, "stream_options": {"include_usage": True}}
    stream = frontend.complete([10], max_tokens=600, **usage)
    next(stream)
    with ThreadPoolExecutor() as threads:
        hooks = [threads.submit(pod.pre_stop) for pod in pods]
        assert list(stream)[-1].usage.completion_tokens == 600
        assert [hook.result() for hook in hooks] == [0, 0]
    assert [pod.processes["runtime"].exit_code() for pod in pods] == [0, 0]


def cards_of(stack):
    return [card.get("card_json", card) for card in stack.cards()]


@pytest.mark.parametrize(
    ("leader", "followers"),
    [
        ("a-0-b-0-b-ldr-0.a-0.llm", ["a-0-b-0-b-wkr-0.a-0.llm", "a-0-b-0-b-wkr-1.a-0.llm"]),
        ("a-b-0.a-b.llm", ["a-b-0-1.a-b.llm", "a-b-0-2.a-b.llm"]),
    ],
    ids=["Grove", "LeaderWorkerSet"],
)
def test_the_leader_waits_for_each_further_node_and_gives_it_ranks(stack, leader, followers):
    (pod,) = pods_for(stack, ["multinode"], NODES="3", GPUS="8", DYNAMO_LEADER_ADDRESS=leader)
    pod.start({**pod.main, "args": ["--help"]}).exit_code()
    assert (pod.home / "ssh").read_text().split() == followers
    hosts = ",".join(f"{host}:8" for host in (leader, *followers))
    assert f"--host\n{hosts}\n-n\n24\n" in (pod.home / "mpirun").read_text()


@pytest.mark.exhaustive
def test_a_stuck_engine_fails_its_own_probe_and_a_new_one_recovers(stack):
    limits = {f"DYN_SIDECAR_ENGINE_{kind}_TIMEOUT_SECS": "1" for kind in ("FREEZE", "STUCK")}
    (pod,) = pods_for(stack, **limits)
    pod.run().processes["main"].signal(signal.SIGSTOP)
    wait_until(lambda: not pod.passes(pod.main, "liveness"), "the engine's liveness to fail")
    assert pod.passes(pod.sidecar, "liveness")
    assert not pod.passes(pod.sidecar, "readiness")
    # A kubelet runs the hook before it restarts a container, and restarts the sidecar too.
    assert (pod.pre_stop(), pod.processes["runtime"].exit_code()) == (0, 0)
    pod.processes["main"].kill()
    pod.run()


def test_a_copied_model_is_awaited_until_the_user_says_that_it_is_whole(stack):
    objects = render(
        write_overlay(
            stack.folder / "overlay", "bases/plain", ["model-cache"], {"MODEL": "/models/mine"}
        )
    )
    machine = Machine(stack, objects)
    download, worker = (
        Pod(machine, pods_of(objects)[name], name) for name in ("download", "worker")
    )
    assert download.start(download.main).exit_code() == 0
    waiting = worker.start(worker.manifest["spec"]["initContainers"][0])
    waiting.wait_for_log("mine/complete; create it")
    assert waiting.popen.poll() is None
    (worker.volumes["models"] / "mine").mkdir()
    (worker.volumes["models"] / "mine/complete").touch()
    assert waiting.exit_code() == 0
