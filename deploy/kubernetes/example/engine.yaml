# For every engine.
kv_cache_config:
  free_gpu_memory_fraction: 0.8
