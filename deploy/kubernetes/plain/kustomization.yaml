# Aggregated workers, with no operator.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../bases/plain
transformers:
  - ../assemble
