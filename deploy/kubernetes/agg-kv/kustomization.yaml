# Aggregated workers behind the KV router.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../bases/operator
components:
  - ../components/kv-routing
replicas:
  - {name: trtllm-worker, count: 2}
transformers:
  - ../assemble
