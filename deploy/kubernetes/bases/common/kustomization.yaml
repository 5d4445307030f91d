# What both bases share. Each kind of pod is a Deployment here, so that components and overlays
# can patch it in the usual way. Those marked local-config are only templates, and are not applied.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - frontend.yaml
  - worker
  - prefill
  - planner.yaml
  - followers.yaml
  - network-policy.yaml
  - disruption-budgets.yaml
# All that an overlay may merge into is here, since it cannot reach a component's ConfigMaps.
configMapGenerator:
  # Variables of the engine and its sidecar. Both read them, so they cannot disagree.
  - name: trtllm-model
    literals:
      - MODEL=Qwen/Qwen3-0.6B
      # If empty, it is the model's own, up to 131,072.
      - CONTEXT_LENGTH=
      - DYN_SERVED_MODEL_NAME=
      - DYN_GRACEFUL_SHUTDOWN_GRACE_PERIOD_SECS=5
  # Files in /config.
  - name: trtllm-engine
    files: [engine.yaml=empty.yaml, prefill.yaml=empty.yaml, decode.yaml=empty.yaml]
  - name: trtllm-scripts
    files: [mpi-launch.sh, model-cache.sh]
  - name: trtllm-planner
    literals:
      - OPTIMIZATION_TARGET=throughput
      - MIN_WORKERS=1
      - MAX_GPUS=8
      - TTFT_MS=500
      - ITL_MS=50
      - PROMETHEUS_ENDPOINT=http://prometheus-operated.monitoring:9090
  - name: trtllm-runbook
    literals: [URL=docs/alerts.md]
    options:
      annotations: {config.kubernetes.io/local-config: "true"}
images:
  - name: trtllm-sidecar
    newTag: 0.3.0
  - name: nvcr.io/nvidia/tensorrt-llm/release
    newTag: 1.4.0rc3.dev202610290007
  - name: nvcr.io/nvidia/ai-dynamo/dynamo-frontend
    newTag: 1.6.1
  - name: nvcr.io/nvidia/ai-dynamo/dynamo-planner
    newTag: 1.6.1
