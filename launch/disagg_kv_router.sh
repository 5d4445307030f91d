#!/usr/bin/env bash
# Two prefill workers behind the KV router and a decode worker, on three GPUs.
# Usage: disagg_kv_router.sh MODEL [options of `trtllm-sidecar up`]
exec trtllm-sidecar up --kv-routing --prefill-workers=2 "$@"
