"""`trtllm-sidecar status`: who is serving, and why a worker gets no traffic."""
