# Values that are given once and needed in a second place.
apiVersion: builtin
kind: ReplacementTransformer
metadata: {name: pods}
replacements:
  # The name that clients ask for is the one given, or else the model's own.
  - source: {kind: ConfigMap, name: trtllm-model, fieldPath: data.DYN_SERVED_MODEL_NAME}
    targets:
      - select: {kind: Deployment, labelSelector: trtllm-sidecar/part=worker}
        fieldPaths: ["spec.template.spec.initContainers.[name=runtime].args.[=--served-model-name=]"]
        options: {delimiter: "=", index: 1}
      - select: {kind: Deployment, labelSelector: trtllm-sidecar/part=worker}
        fieldPaths: ["metadata.annotations.trtllm-sidecar/given-name"]
  - source: {kind: ConfigMap, name: trtllm-model, fieldPath: data.MODEL}
    targets:
      - select: {kind: Deployment, annotationSelector: "trtllm-sidecar/given-name in ()"}
        fieldPaths: ["spec.template.spec.initContainers.[name=runtime].args.[=--served-model-name=]"]
        options: {delimiter: "=", index: 1}
  - source:
      kind: Deployment
      name: trtllm-worker
      fieldPath: spec.template.spec.containers.[name=main].resources.limits.[nvidia.com/gpu]
    targets:
      - select: {kind: Deployment, name: trtllm-worker}
        fieldPaths: ["spec.template.metadata.annotations.trtllm-sidecar/gpus"]
  - source:
      kind: Deployment
      name: trtllm-prefill
      fieldPath: spec.template.spec.containers.[name=main].resources.limits.[nvidia.com/gpu]
    targets:
      - select: {kind: Deployment, name: trtllm-prefill}
        fieldPaths: ["spec.template.metadata.annotations.trtllm-sidecar/gpus"]
  - source: {kind: ConfigMap, name: trtllm-runbook, fieldPath: data.URL}
    targets:
      - select: {kind: PrometheusRule, name: trtllm-sidecar}
        fieldPaths: ["spec.groups.*.rules.*.annotations.runbook_url"]
        options: {delimiter: "#", index: 0}
---
# A patch puts the containers that it names first. This one must come before the sidecar.
apiVersion: builtin
kind: PatchTransformer
metadata: {name: wait-first}
target: {kind: Deployment, labelSelector: trtllm-sidecar/model-cache}
patch: |
  apiVersion: apps/v1
  kind: Deployment
  metadata: {name: any}
  spec:
    template:
      spec:
        initContainers:
          - name: wait-for-model
