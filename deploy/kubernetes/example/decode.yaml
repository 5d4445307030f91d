# For decode engines, in addition to engine.yaml.
enable_attention_dp: true
moe_expert_parallel_size: 16
stream_interval: 10
