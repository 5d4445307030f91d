# An overlay with every component. Copy the folder, correct the paths, and remove what you do not need.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: llm
resources:
  - ../bases/operator
components:
  - ../components/disaggregated
  - ../components/kv-routing
  - ../components/multi-gpu
  - ../components/multinode
  - ../components/multinode-prefill
  - ../components/rdma
  - ../components/model-cache
  - ../components/planner
  - ../components/monitoring
images:
  - name: trtllm-sidecar
    newName: registry.example.com/trtllm-sidecar
configMapGenerator:
  - name: trtllm-model
    behavior: merge
    literals:
      - MODEL=Qwen/Qwen3-235B-A22B-FP8
      - CONTEXT_LENGTH=32768
  - name: trtllm-engine
    behavior: merge
    files: [engine.yaml, prefill.yaml, decode.yaml]
  - name: trtllm-planner
    behavior: merge
    literals: [MAX_GPUS=64]
  - name: trtllm-runbook
    behavior: merge
    literals: ["URL=https://git.example.com/trtllm-sidecar/docs/alerts.md"]
replicas:
  - {name: trtllm-prefill, count: 2}
patches:
  - path: sizes.yaml
transformers:
  - ../assemble
