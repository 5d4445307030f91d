"""Each worker pod's own commands, variables, probes and hook, with its addresses on loopback."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.manifests import pods_of, workers_of
from tests.support.pods import Pod
from tests.support.services import start_etcd
from tests.support.stack import Stack, http
from tests.support.waiting import wait_until


@pytest.fixture
def stack(tmp_path):
    with Stack(tmp_path) as stack:
        yield stack


# disagg-rdma differs from disagg only in resources and capabilities.
@pytest.mark.parametrize("variant", ["agg", "agg-kv", "disagg", "disagg-kv", "plain"])
def test_the_pods_serve_and_their_hook_drains_an_open_stream(stack, variant):
    discovery = start_etcd(stack) if variant == "plain" else {}
    theirs = {
        e["name"]: e.get("value")
        for e in pods_of(variant)["frontend"]["spec"]["containers"][0]["env"]
    }
    assert (theirs.get("DYN_ROUTER_MODE") == "kv") == ("kv" in variant)
    frontend = stack.frontend(discovery, router_mode=theirs.get("DYN_ROUTER_MODE", "round-robin"))
    etcd = discovery.get("ETCD_ENDPOINTS")
    # A prefill would stay 30 s after its last handoff.
    brief = {"DYN_PREFILL_DRAIN_TIMEOUT_S": "1"}
    pods = [Pod(stack, variant, name, etcd).run(**brief) for name in workers_of(variant)]
    frontend.wait_ready()
    for pod in pods:
        assert ("relaying KV events" in pod.sidecar_process.log) == ("kv" in variant)
        assert "sidecar_state" in http.get(f"http://127.0.0.1:{pod.ports['9090']}/metrics").text

    usage = {"stream": True, "stream_options": {"include_usage": True}}
    stream = frontend.complete([10], max_tokens=600, **usage)
    next(stream)
    with ThreadPoolExecutor() as threads:
        hooks = [threads.submit(pod.pre_stop) for pod in pods]
        assert list(stream)[-1].usage.completion_tokens == 600
        assert [hook.result() for hook in hooks] == [0] * len(pods)
    assert [pod.sidecar_process.exit_code() for pod in pods] == [0] * len(pods)


def test_a_stuck_engine_fails_its_own_probe_and_a_new_one_recovers(stack):
    limits = {f"DYN_SIDECAR_ENGINE_{kind}_TIMEOUT_SECS": "1" for kind in ("FREEZE", "STUCK")}
    pod = Pod(stack, "agg", "worker").run(**limits)
    pod.engine_process.signal(signal.SIGSTOP)
    wait_until(lambda: not pod.passes(pod.engine, "liveness"), "the engine's liveness to fail")
    assert pod.passes(pod.sidecar, "liveness")
    assert not pod.passes(pod.sidecar, "readiness")
    # A kubelet runs the hook before it restarts a container, and restarts the sidecar too.
    assert (pod.pre_stop(), pod.sidecar_process.exit_code()) == (0, 0)
    pod.engine_process.kill()
    pod.run(**limits)
