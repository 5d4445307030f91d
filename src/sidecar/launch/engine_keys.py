"""Finds likely slips in an engine's config. TensorRT-LLM gains keys often, so none is refused."""

from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from typing import Any

from sidecar.common import printable

# Of TensorRT-LLM's LlmArgs, by section. Some are here only so that they pass for no other.
_KEYS = {
    "": """allreduce_strategy attention_dp_config attn_backend backend batch_wait_max_tokens_ratio
        batch_wait_timeout_iters batch_wait_timeout_ms cache_transceiver_config checkpoint_format
        context_parallel_size cp_config cuda_graph_config custom_tokenizer decoding_config
        disable_overlap_scheduler dtype enable_attention_dp enable_autotuner enable_chunked_prefill
        enable_iter_perf_stats enable_iter_req_stats enable_lm_head_tp_in_adp enable_lora
        env_overrides gpus_per_node guided_decoding_backend internal_request_auth_key
        kv_cache_config kv_connector_config load_format lora_config max_batch_size max_beam_width
        max_input_len max_num_tokens max_seq_len max_stats_len model_kwargs
        moe_cluster_parallel_size moe_config moe_expert_parallel_size moe_tensor_parallel_size
        num_postprocess_workers otlp_traces_endpoint peft_cache_config perf_metrics_max_requests
        perf_metrics_output_dir pipeline_parallel_size print_iter_log reasoning_parser
        return_perf_metrics revision sampler_type scheduler_config skip_tokenizer_init
        sparse_attention_config speculative_config stream_interval tensor_parallel_size tokenizer
        tokenizer_mode tokenizer_revision torch_compile_config trust_remote_code""",
    "kv_cache_config": """dtype enable_block_reuse enable_partial_reuse event_buffer_max_size
        free_gpu_memory_fraction host_cache_size kv_cache_event_hash_algo kv_events_config
        max_attention_window max_tokens tokens_per_block use_kv_cache_manager_v2""",
    "kv_events_config": "buffer_steps enable_kv_cache_events endpoint publisher replay_endpoint",
    "cache_transceiver_config": "backend kv_transfer_timeout_ms max_tokens_in_buffer",
    "cuda_graph_config": "batch_sizes enable_padding max_batch_size",
    "speculative_config": "decoding_type max_draft_len num_nextn_predict_layers",
}
_KNOWN = {section: keys.split() for section, keys in _KEYS.items()}
# max_seq_length scores 0.88 against max_seq_len.
_CLOSE = 0.87


def likely_slips(values: Mapping[Any, Any], section: str = "") -> Iterator[str]:
    known = _KNOWN.get(section, [])
    for key, value in values.items():
        name = printable(key, 100)
        if name.endswith("_config") and isinstance(value, str):
            yield (
                f"{name} is a string, and should be a section; put its keys on lines of their own, "
                "each with a space after the colon"
            )
        elif name in known:
            yield from likely_slips(value, name) if isinstance(value, Mapping) else ()
        elif close := get_close_matches(name.lower().replace("-", "_"), known, 1, _CLOSE):
            yield f"{name} is no key that we know; did you mean {close[0]}?"
        elif not section and (homes := [home for home in _KNOWN if name in _KNOWN[home]]):
            yield f"{name} belongs in the section {homes[0]}; indent it there"
