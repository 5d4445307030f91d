#!/usr/bin/env bash
# A prefill and a decode worker, on two GPUs.
# Usage: disagg.sh MODEL [options of `trtllm-sidecar up`]
exec trtllm-sidecar up --disagg "$@"
