# Aggregated workers behind the KV router.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../parts/base
components:
  - ../parts/kv-routing
  - ../parts/graph
configMapGenerator:
  - name: trtllm-engine
    files: [engine.yaml]
patches:
  - target: {kind: DynamoGraphDeployment}
    patch: |
      - {op: replace, path: /spec/components/1/replicas, value: 2}
