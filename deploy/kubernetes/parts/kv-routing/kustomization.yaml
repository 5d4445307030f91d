# Turns on the KV router, and makes a sidecar without KV events an error.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: PodTemplate, name: frontend}
    patch: |
      - op: add
        path: /template/spec/containers/0/env/-
        value: {name: DYN_ROUTER_MODE, value: kv}
  - target: {kind: PodTemplate, name: worker}
    patch: |
      - op: add
        path: /template/spec/initContainers/0/args/-
        value: --publish-kv-events
