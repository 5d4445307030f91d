# Settings for trtllm-serve. The sidecar adds those that it needs.
