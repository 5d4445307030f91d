# Adds prefill workers, and makes trtllm-worker the decode workers. It needs the operator.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - patch: |
      apiVersion: nvidia.com/v1beta1
      kind: DynamoGraphDeployment
      metadata:
        name: trtllm
        labels: {trtllm-sidecar/disaggregated: "true"}
  - target: {kind: DynamoGraphDeployment}
    patch: |
      - {op: copy, from: /spec/components/1, path: /spec/components/2}
      - {op: replace, path: /spec/components/1/name, value: prefill}
      - {op: replace, path: /spec/components/1/type, value: prefill}
      - {op: replace, path: /spec/components/2/name, value: decode}
      - {op: replace, path: /spec/components/2/type, value: decode}
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: trtllm-worker}
      spec:
        template:
          spec:
            initContainers:
              - name: runtime
                env:
                  - {name: DYN_DISAGGREGATION_MODE, value: decode}
                  - {name: DYN_TRTLLM_OVERRIDE_ENGINE_ARGS, value: "@/config/decode.yaml"}
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: trtllm-planner}
      spec:
        template:
          spec:
            containers:
              - name: main
                env:
                  - {name: MODE, value: disagg}
