# Prefill workers behind the KV router, and decode workers.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../bases/operator
components:
  - ../components/disaggregated
  - ../components/kv-routing
replicas:
  - {name: trtllm-prefill, count: 2}
transformers:
  - ../assemble
