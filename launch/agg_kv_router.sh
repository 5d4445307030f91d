#!/usr/bin/env bash
# Two workers behind the KV router, on two GPUs.
# Usage: agg_kv_router.sh MODEL [options of `trtllm-sidecar up`]
exec trtllm-sidecar up --kv-routing --workers=2 "$@"
