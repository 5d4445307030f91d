import json

import pytest

from sidecar.fake_engine import EngineOptions, control
from sidecar.openengine.handshake import EngineInfo, EngineUnusable
from sidecar.openengine.v1 import kv_pb2
from sidecar.worker.config import ConfigError, parse_config
from sidecar.worker.engine_settings import effective_settings
from sidecar.worker.kv_events.sources import BadEvents, NoEvents, find_feed

BASE = ["--grpc-endpoint=leader:1", "--model-path=toy"]
EVENTS_ON = """
kv_cache_config:
  use_kv_cache_manager_v2: true
  kv_events_config: {enable_kv_cache_events: true, replay_endpoint: "tcp://*:5657", topic: kv}
"""


def engine(tensor_parallel=1, sources=(), **options):
    settings = EngineOptions(**{"generation": "1.3", **options})
    server = control.server_info(settings, "id")
    server.parallelism.tensor_parallel_size = tensor_parallel
    return EngineInfo(server, control.model_info(settings), "toy", tuple(sources))


def advertised(rank, **fields):
    address = kv_pb2.KvEndpoint(host="fd00::1", port=7000 + rank, protocol="tcp")
    fields = {"transport": "zmq", "endpoint_addr": address, **fields}
    return kv_pb2.KvEventSource(data_parallel_rank=rank, **fields)


@pytest.fixture
def configure(tmp_path):
    def configure(*flags, yaml=EVENTS_ON, overrides=None, **variables):
        (path := tmp_path / "engine.yaml").write_text(yaml)
        files = [f"--extra-engine-args={path}", f"--override-engine-args={json.dumps(overrides)}"]
        return parse_config([*BASE, *files[: 1 + bool(overrides)], *flags], variables)

    return configure


def events(**settings):
    return {"kv_cache_config": {"kv_events_config": settings}}


def test_overrides_reach_into_the_nested_settings(configure):
    feed = find_feed(configure(overrides=events(endpoint="tcp://0.0.0.0:6000")), engine())
    (source,) = feed.sources
    assert (str(source.live), str(source.replay)) == ("tcp://leader:6000", "tcp://leader:5657")
    assert (source.topic, feed.block_size) == ("kv", 32)


@pytest.mark.parametrize(
    ("size", "attention_dp", "variables", "hosts"),
    [
        (2, True, {}, ["leader"] * 2),
        (4, True, {"DYN_TRTLLM_KV_EVENT_HOSTS": "a, b"}, ["a", "a", "b", "b"]),
        (4, True, {"SLURM_STEP_NODELIST": "n[09-10]"}, ["n09", "n09", "n10", "n10"]),
        (2, True, {"SLURM_STEP_NODELIST": "r[1,3]-g", "DYN_TRTLLM_KV_EVENT_HOSTS": "x,y"}, "xy"),
        (3, True, {"SLURM_STEP_NODELIST": "a,b,c", "DYN_TRTLLM_GPUS_PER_NODE": "2"}, "aab"),
        (2, True, {"SLURM_STEP_NODELIST": "a,b", "DYN_TRTLLM_GPUS_PER_NODE": "8"}, ["leader"] * 2),
        (2, True, {"DYN_TRTLLM_KV_EVENT_HOSTS": "fd00::1,[::1]"}, ["[fd00::1]", "[::1]"]),
        (16, False, {"DYN_TRTLLM_KV_EVENT_HOSTS": "a,b"}, "a"),
        (16, False, {"SLURM_STEP_NODELIST": "a,b"}, ["leader"]),
    ],
)
def test_each_rank_is_on_its_node_at_the_base_port_plus_its_rank(
    configure, size, attention_dp, variables, hosts
):
    config = configure(overrides={"enable_attention_dp": attention_dp}, **variables)
    found = [str(source.live) for source in find_feed(config, engine(size)).sources]
    assert found == [f"tcp://{host}:{5557 + rank}" for rank, host in enumerate(hosts)]


@pytest.mark.parametrize(
    ("base", "second"),
    [
        ("tcp://[::]:10", "tcp://leader:11"),
        ("tcp://[::1]:10", "tcp://[::1]:11"),
        ("tcp://other:10", "tcp://other:11"),
        ("ipc:///run/kv", "ipc:///run/kv_dp1"),
    ],
)
def test_a_base_endpoint_beats_the_engine_and_only_a_wildcard_is_replaced(configure, base, second):
    facts = engine(generation="1.4", dp_size=2, sources=map(advertised, range(2)))
    assert str(find_feed(configure(), facts).sources[1].live) == "tcp://[fd00::1]:7001"
    assert (
        str(find_feed(configure(f"--kv-events-endpoint={base}"), facts).sources[1].live) == second
    )


@pytest.mark.parametrize(
    "settings", [events(enable_kv_cache_events=False), events(publisher="null")]
)
def test_events_that_are_off_make_no_subscriber_and_fail_only_when_required(configure, settings):
    with pytest.raises(NoEvents):
        find_feed(configure(overrides=settings), engine())
    assert effective_settings(configure(overrides=settings), engine()).kv_feed is None
    with pytest.raises(EngineUnusable, match="kv_events_config"):
        effective_settings(configure("--publish-kv-events", overrides=settings), engine())


def test_an_unquoted_null_publisher_is_the_default_one(configure):
    assert find_feed(configure(overrides=events(publisher=None)), engine()).sources


@pytest.mark.parametrize(
    ("overrides", "variables", "named"),
    [
        (events(endpoint="tcp://*:65534"), {}, "rank 2 of .* past port 65535"),
        (events(endpoint="inproc://kv"), {}, "another process"),
        (events(replay_endpoint=5657), {}, "replay_endpoint is '5657'"),
        ({"kv_cache_config": {"use_kv_cache_manager_v2": False}}, {}, "use_kv_cache_manager_v2"),
        ({"kv_cache_config": {"enable_block_reuse": False}}, {}, "enable_block_reuse"),
        ({"gpus_per_node": 1}, {"DYN_TRTLLM_KV_EVENT_HOSTS": "a,b,c"}, "rank 3 has no host"),
        ({}, {"DYN_TRTLLM_KV_EVENT_HOSTS": "a,b,c"}, "--gpus-per-node"),
        ({}, {"SLURM_STEP_NODELIST": "a[2-1]"}, "SLURM_STEP_NODELIST"),
        ({}, {"DYN_SIDECAR_KV_EVENTS_LOCAL_ONLY": "1"}, "which node owns"),
    ],
)
def test_a_setting_that_stops_events_is_named(configure, overrides, variables, named):
    config = configure(overrides={"enable_attention_dp": True, **overrides}, **variables)
    with pytest.raises(BadEvents, match=named):
        find_feed(config, engine(4))


def test_the_legacy_buffer_is_named_with_the_setting_to_use(configure):
    config = configure(yaml="kv_cache_config: {event_buffer_max_size: 1024}")
    with pytest.raises(BadEvents, match=r"cannot be read over OpenEngine; set .*kv_events_config"):
        find_feed(config, engine())


@pytest.mark.parametrize(
    ("sources", "named"),
    [
        ([advertised(0)], "rank 1 has no KV event source"),
        ([advertised(0), advertised(0)], "twice"),
        ([advertised(0), advertised(1, encoding="json")], "json"),
    ],
)
def test_a_faulty_report_is_named(configure, sources, named):
    with pytest.raises(BadEvents, match=named):
        find_feed(configure(), engine(generation="1.4", dp_size=2, sources=sources))


def test_a_block_size_is_never_guessed(configure):
    (facts := engine()).server.capacity.ClearField("kv_block_size")
    with pytest.raises(BadEvents, match="--kv-block-size"):
        find_feed(configure(), facts)
    assert find_feed(configure("--kv-block-size=64"), facts).block_size == 64


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--publish-kv-events", "--disable-kv-events"], "contradicts"),
        (["--kv-events-replay-endpoint=tcp://*:1"], "pass both"),
        (["--kv-events-endpoint=5557"], "tcp://HOST:PORT"),
        (["--kv-event-hosts=a:1"], "no ports"),
        (["--kv-event-hosts=a[0-999999999]"], "at most"),
        (["--kv-event-hosts=a[0-999][0-999][0-999]"], "65536 hosts"),
        (["--engine-metrics-url=localhost:8001"], "http://HOST:PORT/PATH"),
    ],
)
def test_a_bad_flag_is_refused(flags, named):
    with pytest.raises(ConfigError, match=named):
        parse_config([*BASE, *flags], {})
