# trtllm-serve's --config file.
guided_decoding_backend: xgrammar
kv_cache_config:
  use_kv_cache_manager_v2: true
  enable_block_reuse: true
  kv_events_config:
    enable_kv_cache_events: true
    endpoint: tcp://127.0.0.1:5557
    replay_endpoint: tcp://127.0.0.1:5657
