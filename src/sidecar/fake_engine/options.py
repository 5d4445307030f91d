"""The fake engine's settings. Each field is also a flag of `trtllm-sidecar fake-engine`."""

import json
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TypeVar

from sidecar.fake_engine.spec import has_xgrammar

T = TypeVar("T")


def _option(default: T, about: str, *choices: str, least: int = 0) -> T:
    return field(default=default, metadata={"about": about, "choices": choices, "least": least})


_positive = partial(_option, least=1)


@dataclass(frozen=True)
class EngineOptions:
    host: str = _option("127.0.0.1", "address to listen on")
    port: int = _option(0, "gRPC port; 0 picks a free one")
    unix_socket: str = _option("", "listen on this socket file instead of a port")
    admin_port: int = _option(0, "loopback HTTP port for faults and the record; 0 is off")
    generation: str = _option("1.4", "the TensorRT-LLM to act as", "1.3", "1.4")
    source: str = _option("scripted", "where tokens come from", "scripted", "cpu")
    model: str = _option("toy", "Hugging Face id or folder; only the cpu source loads it")
    served_model_name: str = _option("", "name to report; the default is --model")
    max_seq_len: int = _option(4096, "context length; 0 leaves it unreported")
    max_num_tokens: int = _positive(8192, "prompt tokens that fit in one step")
    chunked_prefill: bool = _option(False, "accept prompts longer than --max-num-tokens")
    max_batch_size: int = _positive(2048, "requests that run at once; the rest queue")
    max_queued: int = _option(0, "refuse a request while so many queue; 0 is no limit")
    tokens_per_block: int = _positive(32, "KV block size")
    configured_block_size: int = _option(0, "report this size in the capacity, not the true one")
    kv_blocks: int = _positive(65536, "KV blocks for each rank")
    dp_size: int = _positive(1, "attention-DP ranks")
    context_parallel_size: int = _positive(1, "report so many ranks that share each prompt")
    conversation_affinity: bool = _option(False, "keep each conversation on its first rank")
    auth_key: str = _option("", "with that, put a signed sub-agent on its parent's rank")
    draft_tokens: int = _option(0, "one-model speculation: up to this many more tokens a step")
    enable_penalty: bool = _option(False, "allow penalties with --draft-tokens")
    max_beam_width: int = _positive(1, "above 1, every request is refused")
    kv_events_endpoint: str = _option("", "publish KV events here, as tcp://127.0.0.1:5557")
    kv_replay_endpoint: str = _option("", "replay them here; rank r adds r to both ports")
    kv_buffer_steps: int = _option(10000, "batches that are kept for replay")
    kv_topic: str = _option("", "topic of the KV events")
    hash_layout: str = _option(
        "", "of the blocks; else as its version has it", "", "python", "cpp", "unknown"
    )
    follower_port: int = _option(0, "gRPC port of a second node, which owns half of the ranks")
    load_metrics: bool = _option(False, "report KV blocks in GetLoad")
    metrics_port: int = _option(0, "loopback port of /prometheus/metrics; 0 is off")
    iteration_stats: bool = _option(False, "keep gauges and the true figures of each step")
    step_ms: float = _option(0.0, "duration of one step")
    prefill_ms_per_token: float = _option(0.0, "extra step time for each uncached prompt token")
    stream_interval: int = _positive(1, "send a result at step 1, every Nth step and the end")
    transceiver: str = _option("", "allow prefill and decode legs", "", "python", "cpp")
    kv_transfer_timeout_ms: float = _option(60000.0, "how long a handoff's blocks are held")
    transfer_ms: float = _option(1.0, "duration of a KV transfer from this engine")
    prefill_only: bool = _option(False, "refuse all but prefill legs, as a CSA2 prefill model does")
    pipelined_transfer: bool = _option(False, "refuse every prefill leg, as that setting does")
    transfers_fail_after_cancel: bool = _option(False, "have that known issue of 1.4.0rc1")
    guided_backend: str = _option("", "accept guided requests", "", "xgrammar", "llguidance")
    modalities: str = _option("", "accepted media, a comma list of image, video and audio")
    single_process: bool = _option(False, "report a long prompt as that worker mode does")
    stall_timeout_secs: float = _option(30.0, "abort a request when one write blocks this long")
    vocab_size: int = _option(0, "of the scripted source; else that of the folder --model, or 1024")
    pose: str = _option("", "act as a server that cannot be used", "", "stub", "smg")
    schema_revision: int = _option(1, "OpenEngine revision to report")
    minimum_client_revision: int = _option(1, "oldest client revision to report")
    unreported_capabilities: bool = _option(False, "leave every capability unset")

    def __post_init__(self) -> None:
        for name, spec in self.__dataclass_fields__.items():
            value = getattr(self, name)
            choices = spec.metadata["choices"]
            if choices and value not in choices:
                raise ValueError(f"{name} must be one of {choices}, not {value!r}")
            if isinstance(value, int | float) and not value >= (least := spec.metadata["least"]):
                raise ValueError(f"{name} must be at least {least}, not {value}")
        if max(self.port, self.admin_port, self.follower_port, self.metrics_port) > 65535:
            raise ValueError("a port must be at most 65535")
        if not set(self.modality_names) <= {"image", "video", "audio"}:
            raise ValueError(f"modalities are image, video and audio, not {self.modalities!r}")
        if self.source == "cpu" and (self.guided_backend == "llguidance" or self.modalities):
            raise ValueError("the cpu source guides only with xgrammar, and reads no media")
        if self.source == "cpu" and self.guided_backend and not has_xgrammar():
            raise ValueError("guided decoding needs `pip install 'trtllm-sidecar[guided]'`")
        if self.conversation_affinity and self.generation == "1.3":
            raise ValueError("TensorRT-LLM 1.3 takes no conversation id; use --generation 1.4")
        if self.modalities and self.generation == "1.3":
            raise ValueError("TensorRT-LLM 1.3 accepts no media; use --generation 1.4")
        if self.generation == "1.3" and (self.load_metrics or self.metrics_port):
            raise ValueError(
                "TensorRT-LLM 1.3 reports no KV load and no metrics; use --generation 1.4"
            )
        if self.follower_port and not self.advertises_events:
            raise ValueError("a follower node answers only on TensorRT-LLM 1.4 with KV events on")
        if self.advertises_events and not self.kv_events_endpoint.startswith("tcp://"):
            raise ValueError(
                "TensorRT-LLM 1.4 advertises its KV events, so they need a tcp:// address"
            )

    @property
    def advertises_events(self) -> bool:
        return self.generation == "1.4" and bool(self.kv_events_endpoint)

    @property
    def scripted_vocab_size(self) -> int:
        path = Path(self.model, "config.json")
        config = json.loads(path.read_bytes()) if not self.vocab_size and path.exists() else {}
        own = (config.get("text_config") or config).get("vocab_size")
        return self.vocab_size or own or 1024

    @property
    def name(self) -> str:
        return self.served_model_name or self.model

    @property
    def context_length(self) -> int:
        """The limit that is enforced, whether or not it is reported."""
        return self.max_seq_len or 131072

    @property
    def modality_names(self) -> list[str]:
        return [name for name in self.modalities.split(",") if name]
