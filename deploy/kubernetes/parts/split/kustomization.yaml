# Makes the graph's worker into two: component 1 is the prefill, and component 2 the decode.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: DynamoGraphDeployment}
    patch: |
      - {op: copy, from: /spec/components/1, path: /spec/components/-}
      - {op: replace, path: /spec/components/1/name, value: prefill}
      - {op: replace, path: /spec/components/1/type, value: prefill}
      - op: add
        path: /spec/components/1/podTemplate/spec/initContainers/0/args/-
        value: --disaggregation-mode=prefill
      - {op: replace, path: /spec/components/2/name, value: decode}
      - {op: replace, path: /spec/components/2/type, value: decode}
      - op: add
        path: /spec/components/2/podTemplate/spec/initContainers/0/args/-
        value: --disaggregation-mode=decode
