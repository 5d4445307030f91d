"""Every setting of the sidecar. A field's flag is its name, with dashes.

Its variable is spelled out, or is one of the three prefixes below and its name in capitals.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sidecar.common import Role
from sidecar.common.network import Address, ZmqAddress
from sidecar.dynamo_io.servers import Planes
from sidecar.worker.config import values
from sidecar.worker.config.engine_args import EngineArgs, from_file, from_text
from sidecar.worker.config.values import Secret

OURS = "DYN_SIDECAR_*"
TRTLLM = "DYN_TRTLLM_*"
DYNAMO = "DYN_*"
DEFAULT = "default"
ENGINE_CONFIG = "engine config"
MODEL = "model"
PEERS = "peers"
TRANSPORTS = ("builtin", "grpcio")
ROUTER_OPTIONS = (
    "router_session_affinity_ttl_secs",
    "router_session_affinity_mode",
    "active_decode_blocks_threshold",
    "active_prefill_tokens_threshold",
    "active_prefill_tokens_threshold_frac",
)


@dataclass(frozen=True)
class Setting:
    read: Callable[[str], Any]
    default: str | None
    variable: str | None
    about: str
    required: bool = False
    has_flag: bool = True
    is_switch: bool = False


def setting(
    read: Callable[[str], Any], default: str | None, variable: str | None, about: str, **kind: bool
) -> Any:
    return field(metadata={"setting": Setting(read, default, variable, about, **kind)})


def switch(
    variable: str, about: str, read: Callable[[str], Any] = values.boolean, default: str = "false"
) -> Any:
    return setting(read, default, variable, about, is_switch=True)


def flag_only(read: Callable[[str], Any], about: str) -> Any:
    return setting(read, None, None, about)


def variable_only(
    read: Callable[[str], Any], default: str | None, variable: str, about: str
) -> Any:
    return setting(read, default, variable, about, has_flag=False)


@dataclass(frozen=True, kw_only=True)
class Place:
    """Where in Dynamo a worker is. `status` needs only this."""

    namespace: str = setting(values.path_segment, "dynamo", DYNAMO, "Dynamo namespace")
    namespace_suffix: str | None = variable_only(
        values.path_segment, None, "DYN_NAMESPACE_WORKER_SUFFIX", "appended to the namespace"
    )
    component: str = setting(
        values.path_segment, "backend", DYNAMO, "component of an aggregated worker"
    )
    endpoint: str = setting(
        values.endpoint, "generate", DYNAMO, "a name, or dyn://NAMESPACE.COMPONENT.NAME"
    )
    discovery_backend: str = setting(
        values.one_of("kubernetes", "etcd", "file", "mem"),
        "etcd",
        DYNAMO,
        "kubernetes, etcd, file or mem",
    )
    request_plane: str = setting(values.one_of("tcp", "nats"), "tcp", DYNAMO, "tcp or nats")
    response_plane: str | None = setting(
        values.one_of("tcp", "quic", "velo"),
        None,
        DYNAMO,
        "tcp or quic, or velo where the runtime has it, as on the frontend",
    )
    event_plane: str | None = setting(
        values.one_of("nats", "zmq"), None, DYNAMO, "nats or zmq, as on the frontend"
    )
    # For each setting: its flag, its variable, DEFAULT, ENGINE_CONFIG, MODEL or PEERS.
    sources: Mapping[str, str] = field(default_factory=dict)

    def is_given(self, name: str) -> bool:
        """Whether a flag or a variable has set it."""
        return self.sources[name] not in (DEFAULT, ENGINE_CONFIG, MODEL, PEERS)

    @property
    def planes(self) -> Planes:
        return Planes(*(getattr(self, name) for name in Planes._fields))

    def own_path(self, role: Role) -> str:
        namespace, component, name = self.usual_path(role).split(".")
        if "." in self.endpoint:
            component = self.endpoint.split(".")[1]
        return f"{namespace}.{component}.{name}"

    def usual_path(self, role: Role) -> str:
        """Where the workers of a role are in our namespace, unless --endpoint moves them."""
        *outer, name = self.endpoint.split(".")
        namespace = outer[0] if outer else self.namespace
        suffix = self.namespace_suffix
        if suffix and not namespace.endswith(f"-{suffix}"):
            namespace = f"{namespace}-{suffix}"
        fixed = {Role.PREFILL: "prefill", Role.DECODE: "backend"}
        return f"{namespace}.{fixed.get(role, self.component)}.{name}"


@dataclass(frozen=True, kw_only=True)
class Config(Place):
    # The engine
    grpc_endpoint: Address = setting(
        values.grpc_endpoint,
        None,
        OURS,
        "the engine: HOST:PORT, [IPV6]:PORT, a plaintext URL or unix:PATH",
        required=True,
    )
    grpc_connections: int = setting(
        values.integer(1, 1024),
        "8",
        OURS,
        "the most connections to the engine; each takes 128 streams before the next is used",
    )
    pace_reads: bool = switch(
        OURS,
        "let a busy connection's messages gather for up to 2 ms, which saves CPU",
        default="true",
    )
    grpc_transport: str = setting(
        values.one_of(*TRANSPORTS),
        "builtin",
        OURS,
        "the client for Generate: builtin, or grpcio, which takes more CPU",
    )
    grpc_connect_attempt_timeout_secs: float = setting(
        values.positive_seconds, "30", OURS, "longest single attempt to reach the engine"
    )
    grpc_retry_interval_secs: float = setting(
        values.positive_seconds, "1", OURS, "pause between attempts at start-up"
    )
    grpc_startup_deadline_secs: float = setting(
        values.positive_seconds, "1800", OURS, "how long start-up waits for the engine"
    )

    # The model
    model_path: str = setting(
        values.model_path,
        None,
        None,
        "Hugging Face id or folder with the tokenizer and chat template",
        required=True,
    )
    revision: str | None = setting(
        values.revision, None, TRTLLM, "branch, tag or commit of a Hugging Face id"
    )
    tokenizer: str | None = setting(
        values.model_path,
        None,
        OURS,
        "Hugging Face id or folder to take the tokenizer from instead",
    )
    served_model_name: str | None = setting(
        values.name, None, DYNAMO, "name that clients ask for; else --model-path"
    )
    model_aliases: tuple[str, ...] | None = setting(
        values.names, None, OURS, "further names, separated by commas"
    )
    context_length: int | None = setting(
        values.integer(1, 2**32 - 1),
        None,
        "TRTLLM_CONTEXT_LENGTH",
        "prompt plus output tokens; else the engine's --max_seq_len, or the model's own",
    )
    endpoint_types: tuple[str, ...] = setting(
        values.endpoint_types, "chat,completions", DYNAMO, "OpenAI routes to serve, or none"
    )
    custom_jinja_template: str | None = setting(
        values.existing_file, None, DYNAMO, "chat template file to use instead"
    )
    verify_model: bool = switch(
        OURS, "check at start-up that Dynamo's frontend can load the model's files", default="true"
    )
    dyn_tool_call_parser: str | None = setting(
        values.or_none(values.tool_parser),
        values.AUTO,
        "DYN_TOOL_CALL_PARSER",
        "the frontend's tool-call parser, or none",
    )
    dyn_reasoning_parser: str | None = setting(
        values.or_none(values.reasoning_parser),
        values.AUTO,
        "DYN_REASONING_PARSER",
        "the frontend's reasoning parser, or none",
    )
    dyn_default_thinking_mode: str | None = setting(
        values.or_none(values.one_of("enabled", "disabled")),
        values.AUTO,
        "DYN_DEFAULT_THINKING_MODE",
        "enabled, disabled or none, for requests that do not say",
    )
    model_sampling: bool = switch(
        OURS, "take what a request leaves unset from generation_config.json", default="true"
    )
    dyn_structural_tag: dict[str, Any] | None = setting(
        values.structural_tags,
        "true",
        "DYN_STRUCTURAL_TAG",
        "hold forced and strict tool calls to their schemas: true, false or JSON with options",
        is_switch=True,
    )
    max_compile_secs: float = setting(
        values.positive_seconds,
        "5",
        OURS,
        "refuse a constraint that the engine could take longer than this to compile",
    )
    exclude_tools_when_tool_choice_none: bool = setting(
        values.boolean, "true", DYNAMO, "leave tools out of the prompt when tool_choice is none"
    )
    enable_multimodal: bool = switch(TRTLLM, "pass media URLs on, for the engine to fetch")
    allow_remote_media: bool = variable_only(
        values.boolean, "true", "DYN_MM_ALLOW_REMOTE_URLS", "false allows media only as data URLs"
    )

    # The worker's role
    disaggregation_mode: Role = setting(values.role, "agg", DYNAMO, "agg, prefill or decode")
    route_to_encoder: bool = switch(
        DYNAMO,
        "refused: OpenEngine cannot carry an encoder's output",
        values.refused("OpenEngine cannot carry an encoder's output; use --enable-multimodal"),
    )
    enable_rl: bool = switch(
        DYNAMO,
        "refused: OpenEngine has no calls that update weights",
        values.refused("OpenEngine has no calls that update weights; leave it off"),
    )

    # Routing. Dynamo's variables for these are the frontend's, and often shared with its workers.
    router_mode: str | None = flag_only(
        values.router_mode,
        "how the frontend routes to this role, such as kv or round-robin; the next five need it",
    )
    router_session_affinity_ttl_secs: int | None = flag_only(
        values.integer(1, 31_536_000), "keep a session on its worker until it is idle this long"
    )
    router_session_affinity_mode: str | None = flag_only(
        values.one_of("hard", "soft"), "hard, or soft to make that only a preference"
    )
    active_decode_blocks_threshold: float | None = flag_only(
        values.or_none(values.fraction), "a worker is busy above this share of its KV blocks"
    )
    active_prefill_tokens_threshold: int | None = flag_only(
        values.or_none(values.integer(0, 2**53)), "or above this many prompt tokens in progress"
    )
    active_prefill_tokens_threshold_frac: float | None = flag_only(
        values.or_none(values.ratio), "or above this multiple of the engine's max_num_tokens"
    )
    subagent_affinity_auth_key: Secret | None = setting(
        Secret,
        None,
        "TRTLLM_SUBAGENT_AFFINITY_AUTH_KEY",
        "the prefill engine's internal_request_auth_key",
    )
    subagent_affinity_auth_key_file: Secret | None = setting(
        values.secret_file, None, OURS, "a file with that key"
    )

    # Disaggregation
    kv_transfer_timeout_secs: float = setting(
        values.positive_seconds,
        "60",
        OURS,
        "how long the prefill engine holds blocks; else the engine config's kv_transfer_timeout_ms",
    )
    release_handoffs: bool = switch(
        OURS, "free the prefill's blocks when decode refuses a request", default="true"
    )

    # KV events
    publish_kv_events: bool = switch(TRTLLM, "refuse to serve without KV events")
    disable_kv_events: bool = switch(OURS, "relay no KV events")
    extra_engine_args: EngineArgs | None = setting(
        from_file, None, TRTLLM, "the engine's --config file"
    )
    override_engine_args: EngineArgs | None = setting(
        from_text, None, TRTLLM, "settings that replace those of that file: JSON, or @FILE"
    )
    write_engine_args: Path | None = flag_only(
        Path, "write the engine's complete config to this file"
    )
    kv_events_endpoint: ZmqAddress | None = setting(
        ZmqAddress.parse,
        None,
        OURS,
        "where rank 0 publishes KV events; else the engine or its config says",
    )
    kv_events_replay_endpoint: ZmqAddress | None = setting(
        ZmqAddress.parse, None, OURS, "where rank 0 replays them"
    )
    kv_event_hosts: tuple[str, ...] | None = setting(
        values.host_list, None, TRTLLM, "the engine's nodes, in rank order"
    )
    slurm_nodes: str | None = variable_only(
        str, None, "SLURM_STEP_NODELIST", "the engine's nodes, when no list is given"
    )
    gpus_per_node: int | None = setting(values.integer(1, 1024), None, TRTLLM, "ranks on each node")
    engine_nodes: int = setting(
        values.integer(1, 1024), "1", OURS, "the number of the engine's nodes"
    )
    kv_block_size: int | None = setting(
        values.integer(1, 2**20), None, TRTLLM, "tokens in a block; else the engine's"
    )
    kv_events_local_only: bool = switch(OURS, "leave other nodes' ranks to their own sidecars")
    relay_only: bool = switch(OURS, "only relay this node's KV events, and serve no requests")

    # Metrics
    publish_metrics: bool = switch(
        TRTLLM, "pass on the engine's metrics, and publish forward passes"
    )
    engine_metrics_url: str | None = setting(
        values.http_url, None, OURS, "the engine's metrics; else port 8001 of its host"
    )
    fpm_trace: bool = switch(DYNAMO, "publish forward passes, and write them to files")
    forward_pass_port: str | None = variable_only(
        str, None, "DYN_FORWARDPASS_METRIC_PORT", "any value publishes forward passes"
    )
    exports_spans: bool = variable_only(
        values.dynamos_switch,
        "false",
        "OTEL_EXPORT_ENABLED",
        "export spans over OTLP, as Dynamo does",
    )

    # Health
    probe_port: int | None = setting(
        values.integer(1, 65535), None, OURS, "port for probes and the drain"
    )
    probe_host: str = setting(values.name, "0.0.0.0", "DYN_SYSTEM_HOST", "address of that port")
    memory_limit_mib: int = setting(
        values.integer(256, 1 << 30),
        "1024",
        OURS,
        "refuse work that would take more memory than this",
    )
    remote_status: bool = switch(OURS, "let other hosts read /status, /requests and the reasons")
    engine_freeze_timeout_secs: float = setting(
        values.positive_seconds, "10", OURS, "withdraw after this long with no reply and no token"
    )
    engine_progress_timeout_secs: float = setting(
        values.seconds,
        "60",
        OURS,
        "withdraw after this long with no token, plus time for a prefill; 0 is off",
    )
    engine_min_prefill_rate: int = setting(
        values.integer(1, 10**9), "1000", OURS, "slowest healthy prefill, in tokens a second"
    )
    engine_stuck_timeout_secs: float = setting(
        values.positive_seconds,
        "60",
        OURS,
        "fail /engine/live once the engine has been frozen, hanging or not ready for this long",
    )
    ejection: bool = switch(
        OURS,
        "leave routing while this worker fails, stalls or answers wrongly, and its peers do not",
        default="true",
    )
    engine_stall_secs: float = setting(
        values.seconds,
        "3",
        OURS,
        "eject after this long with no token, plus time for the work in hand; 0 is off",
    )
    answer_check_secs: float = setting(
        values.seconds, "40", OURS, "time between two checks of the engine's answers; 0 is off"
    )
    start_cordoned: bool = switch(OURS, "take no requests until `uncordon`")
    block_secs: float = setting(
        values.positive_seconds, "3600", OURS, "how long a request that hurts engines is refused"
    )
    slow_request_secs: float = setting(
        values.seconds, "5", OURS, "log a request that has had no token for this long; 0 is off"
    )
    canary_enabled: bool = variable_only(
        values.boolean,
        "false",
        "DYN_HEALTH_CHECK_ENABLED",
        "turns on the canary, Dynamo's own periodic request",
    )
    health_check_payload: dict[str, Any] | None = setting(
        values.json_object, None, DYNAMO, "the canary's request, as JSON or @FILE"
    )
    endpoint_health_status: str | None = variable_only(
        str,
        None,
        "DYN_SYSTEM_USE_ENDPOINT_HEALTH_STATUS",
        "makes Dynamo's /live depend on the engine, and so draws a warning",
    )

    # Drain
    drain_grace_secs: float = setting(
        values.seconds,
        "5",
        "DYN_GRACEFUL_SHUTDOWN_GRACE_PERIOD_SECS",
        "how long late arrivals are expected after leaving discovery",
    )
    drain_timeout_secs: float = setting(
        values.seconds,
        "600",
        "DYN_WORKER_GRACEFUL_SHUTDOWN_TIMEOUT",
        "how long a drain may wait for open work; before a restart in place, 30 by default",
    )
    prefill_drain_secs: float = setting(
        values.seconds,
        "30",
        "DYN_PREFILL_DRAIN_TIMEOUT_S",
        "how long after its last handoff a prefill stays",
    )

    # Topology, which Dynamo's operator sets
    topology_enabled: bool = variable_only(
        values.boolean,
        "false",
        DYNAMO,
        "tell the router this node's zone or rack; Dynamo's operator sets these",
    )
    topology_folder: str = variable_only(
        values.name, "/etc/dynamo/topology", "DYN_TOPOLOGY_MOUNT_PATH", "one file for each domain"
    )
    kv_transfer_domain: str | None = variable_only(
        values.name, None, DYNAMO, "domain within which KV transfers stay"
    )
    kv_transfer_enforcement: str = variable_only(
        values.one_of("required", "preferred"), "required", DYNAMO, "required or preferred"
    )
    kv_transfer_preferred_weight: float | None = variable_only(
        values.fraction, None, DYNAMO, "weight of preferred, 0 to 1"
    )

    # --extra-engine-args under --override-engine-args.
    engine_args: EngineArgs = field(default_factory=EngineArgs.layered)

    @property
    def model_name(self) -> str:
        return self.served_model_name or self.model_path

    @property
    def aliases(self) -> tuple[str, ...]:
        return tuple(alias for alias in self.model_aliases or () if alias != self.model_name)

    @property
    def router_options(self) -> dict[str, Any]:
        """Those that are set, by the names that Dynamo's RouterConfig gives them."""
        given = {name.removeprefix("router_"): getattr(self, name) for name in ROUTER_OPTIONS}
        return {name: value for name, value in given.items() if value is not None}

    @property
    def subagent_key(self) -> Secret | None:
        in_config = self.engine_args.get("internal_request_auth_key")
        fallback = Secret(in_config) if in_config and isinstance(in_config, str) else None
        return self.subagent_affinity_auth_key or self.subagent_affinity_auth_key_file or fallback

    @property
    def publishes_forward_passes(self) -> bool:
        return self.publish_metrics or self.fpm_trace or self.forward_pass_port is not None

    @property
    def restart_drain_secs(self) -> float:
        """All workers may have to restart at once, and none takes a request until it has."""
        return self.drain_timeout_secs if self.is_given("drain_timeout_secs") else 30

    @property
    def metrics_url(self) -> str:
        default = Address(self.grpc_endpoint.host or "127.0.0.1", 8001)
        return self.engine_metrics_url or f"http://{default}/prometheus/metrics"

    @property
    def endpoint_path(self) -> str:
        return self.own_path(self.disaggregation_mode)
