"""`trtllm-sidecar check-model`: what a model's small files say of serving it."""
