# Aggregated workers with no operator, CRD or RBAC. They are discovered through etcd.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../parts/base
  - workloads.yaml
  - etcd.yaml
configMapGenerator:
  - name: trtllm-engine
    files: [engine.yaml]
  # What the operator would set.
  - name: trtllm-dynamo
    literals:
      - DYN_DISCOVERY_BACKEND=etcd
      - ETCD_ENDPOINTS=http://trtllm-etcd:2379
      - DYN_REQUEST_PLANE=tcp
      - DYN_EVENT_PLANE=zmq
patches:
  - target: {kind: PodTemplate}
    patch: |
      - {op: add, path: /template/spec/automountServiceAccountToken, value: false}
  - target: {kind: PodTemplate, name: worker}
    patch: |
      - op: add
        path: /template/spec/initContainers/0/envFrom/-
        value: {configMapRef: {name: trtllm-dynamo}}
  - target: {kind: PodTemplate, name: frontend}
    patch: |
      - op: add
        path: /template/spec/containers/0/envFrom
        value: [{configMapRef: {name: trtllm-dynamo}}]
      - op: add
        path: /template/spec/containers/0/readinessProbe
        value: {httpGet: {path: /live, port: 8000}}
replacements:
  - source: {kind: PodTemplate, name: frontend, fieldPath: template}
    targets:
      - select: {kind: Deployment, name: trtllm-frontend}
        fieldPaths: [spec.template]
        options: {create: true}
  - source: {kind: PodTemplate, name: worker, fieldPath: template}
    targets:
      - select: {kind: Deployment, name: trtllm-worker}
        fieldPaths: [spec.template]
        options: {create: true}
