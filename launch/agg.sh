#!/usr/bin/env bash
# One worker that does both prefill and decode, on one GPU.
# Usage: agg.sh MODEL [options of `trtllm-sidecar up`]
exec trtllm-sidecar up "$@"
