"""Settles which KV event sources to collect: from a flag, the engine's report, or its YAML.

The first of those that has an address applies. In the flag and the YAML, a wildcard host stands for
the node that each rank runs on.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from sidecar.common import SidecarError, printable
from sidecar.common.network import ZmqAddress
from sidecar.openengine.handshake import EngineInfo
from sidecar.openengine.v1 import kv_pb2
from sidecar.worker.config import Config
from sidecar.worker.config.engine_args import EVENTS, EngineArgs
from sidecar.worker.config.values import host_list

_DEFAULT_ENDPOINT = "tcp://*:5557"


@dataclass(frozen=True)
class Source:
    rank: int
    live: ZmqAddress
    replay: ZmqAddress | None = None
    topic: str = ""


@dataclass(frozen=True)
class Feed:
    """The KV event sources that this process collects."""

    sources: tuple[Source, ...]
    block_size: int
    # Who named the sources, for the log.
    origin: str
    # Set when other nodes' sidecars collect the remaining ranks: the engine id that they share.
    shared_as: str | None = None


class NoEvents(SidecarError):
    """The engine publishes none, which is fine unless they are required."""


class BadEvents(SidecarError):
    """Events were meant to flow, but cannot."""


def rank_count(config: Config, engine: EngineInfo) -> int:
    """An older engine does not report its attention-DP size, so its settings must tell."""
    parallelism = engine.server.parallelism
    if parallelism.data_parallel_size or config.engine_args.get("enable_attention_dp") is not True:
        return engine.ranks
    return parallelism.tensor_parallel_size or 1


def find_feed(config: Config, engine: EngineInfo) -> Feed:
    if config.disable_kv_events:
        raise NoEvents(f"{config.sources['disable_kv_events']} is set")
    ranks = rank_count(config, engine)
    try:
        if base := config.kv_events_endpoint:
            first = Source(0, base, config.kv_events_replay_endpoint)
            sources = _spread(first, ranks, config)
            origin = config.sources["kv_events_endpoint"]
        elif engine.kv_sources:
            sources = list(_advertised(engine.kv_sources, ranks))
            origin = "the engine"
        else:
            first = _configured(config.engine_args)
            sources = _spread(first, ranks, config)
            origin = "the engine's settings"
    except ValueError as error:
        raise BadEvents(printable(error)) from None
    if not (block_size := config.kv_block_size or engine.block_size):
        raise BadEvents("the engine reports no KV block size", "pass --kv-block-size")
    return _own_share(Feed(tuple(sources), block_size, origin), ranks, config, engine)


def _own_share(feed: Feed, ranks: int, config: Config, engine: EngineInfo) -> Feed:
    wanted = set(range(ranks))
    node = engine.node
    if config.relay_only or config.kv_events_local_only:
        if node is None:
            raise BadEvents(
                "the engine does not say which node owns which rank",
                "leave out --relay-only and --kv-events-local-only, so that the leader collects "
                "every rank",
            )
        wanted = set(node.local_ranks)
        feed = replace(feed, shared_as=node.engine_id)
    if missing := sorted(wanted - {source.rank for source in feed.sources}):
        raise BadEvents(
            f"rank {printable(', '.join(map(str, missing)), 200)} has no KV event source",
            "check the engine's log, or pass --kv-events-endpoint",
        )
    return replace(feed, sources=tuple(s for s in feed.sources if s.rank in wanted))


def _advertised(sources: Sequence[kv_pb2.KvEventSource], ranks: int) -> Iterator[Source]:
    seen: set[int] = set()
    for source in sources:
        rank = source.data_parallel_rank
        address = source.endpoint_addr
        form = source.transport, source.encoding or "msgpack", source.schema_version or 1
        if form != ("zmq", "msgpack", 1):
            raise ValueError(f"rank {rank} publishes KV events as {form}; upgrade trtllm-sidecar")
        if rank in seen or rank >= ranks:
            raise ValueError(f"the engine lists rank {rank} twice, or has no such rank")
        seen.add(rank)
        live = _address(ZmqAddress(address.host.strip("[]"), address.port), f"rank {rank}'s source")
        replay = source.replay_endpoint and _address(
            source.replay_endpoint, f"rank {rank}'s replay"
        )
        yield Source(rank, live, replay or None, source.topic)


def _address(text: object, what: str) -> ZmqAddress:
    try:
        return ZmqAddress.parse(str(text))
    except ValueError as error:
        raise ValueError(f"{what} is '{printable(text, 100)}': {error}") from None


def _configured(args: EngineArgs) -> Source:
    enable = f"set {EVENTS}.enable_kv_cache_events: true"
    if args.get(f"{EVENTS}.enable_kv_cache_events") is not True:
        if args.get("kv_cache_config.event_buffer_max_size"):
            raise ValueError(
                "kv_cache_config.event_buffer_max_size fills a buffer that cannot be read over "
                f"OpenEngine; {enable}"
            )
        raise NoEvents(
            "the engine advertises none",
            f"{enable} in its --config file, and for TensorRT-LLM 1.3 pass that file as "
            "--extra-engine-args",
        )
    events = args.get(EVENTS)
    if events.get("publisher") == "null":
        raise NoEvents(f"{EVENTS}.publisher is 'null'", "set it to zmq")
    for key, needed in args.event_blockers():
        raise ValueError(f"KV events need {key}: {needed}")
    live = _address(events.get("endpoint", _DEFAULT_ENDPOINT), f"{EVENTS}.endpoint")
    replay = events.get("replay_endpoint")
    replay = _address(replay, f"{EVENTS}.replay_endpoint") if replay else None
    return Source(0, live, replay, str(events.get("topic") or ""))


def _spread(first: Source, ranks: int, config: Config) -> list[Source]:
    own_host = config.grpc_endpoint.host or "127.0.0.1"
    needs_hosts = first.live.is_wildcard or (first.replay and first.replay.is_wildcard)
    hosts = _hosts(ranks, config, own_host) if needs_hosts else [own_host] * ranks
    return [
        Source(
            rank,
            first.live.of_rank(rank, host),
            first.replay and first.replay.of_rank(rank, host),
            first.topic,
        )
        for rank, host in enumerate(hosts)
    ]


def _hosts(ranks: int, config: Config, own_host: str) -> list[str]:
    """Each rank's host. Without attention DP only rank 0 publishes, and it is on the leader."""
    per_node = config.gpus_per_node or config.engine_args.get("gpus_per_node")
    if per_node is not None and not (isinstance(per_node, int) and per_node > 0):
        raise ValueError("gpus_per_node must be a whole number above 0")
    nodes = config.kv_event_hosts
    if nodes is None and ranks > (per_node or 1) and config.slurm_nodes:
        try:
            nodes = host_list(config.slurm_nodes)
        except ValueError as error:
            raise ValueError(f"SLURM_STEP_NODELIST: {error}, or pass --kv-event-hosts") from None
    nodes = nodes or (own_host,)
    if not per_node and ranks > 1 and ranks % len(nodes):
        raise ValueError(
            f"{ranks} ranks do not fill {len(nodes)} hosts evenly; pass --gpus-per-node"
        )
    per_node = per_node or max(1, ranks // len(nodes))
    if ranks > per_node * len(nodes):
        raise ValueError(
            f"rank {per_node * len(nodes)} has no host, with {per_node} ranks on each of "
            f"{len(nodes)}; list every node in --kv-event-hosts"
        )
    return [nodes[rank // per_node] for rank in range(ranks)]
