# Prefill workers (component 1) and decode workers (component 2).
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../parts/base
components:
  - ../parts/graph
  - ../parts/split
configMapGenerator:
  - name: trtllm-engine
    files: [engine.yaml]
patches:
  - target: {kind: DynamoGraphDeployment}
    patch: |
      - {op: replace, path: /spec/components/1/replicas, value: 1}
      - {op: replace, path: /spec/components/2/replicas, value: 1}
