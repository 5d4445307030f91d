# Prefill workers and decode workers, with KV transfers over RDMA.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../bases/operator
components:
  - ../components/disaggregated
  - ../components/rdma
transformers:
  - ../assemble
