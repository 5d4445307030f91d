# Prefill workers and decode workers.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../bases/operator
components:
  - ../components/disaggregated
transformers:
  - ../assemble
