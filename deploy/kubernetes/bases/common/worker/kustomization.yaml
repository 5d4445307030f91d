# An aggregated worker, or with the component `disaggregated` a decode worker.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../template
patches:
  - target: {kind: Deployment}
    patch: |
      - {op: replace, path: /metadata/name, value: trtllm-worker}
