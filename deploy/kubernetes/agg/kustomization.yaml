# Aggregated workers.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../bases/operator
transformers:
  - ../assemble
