# The later steps set these, and go by them.
apiVersion: builtin
kind: AnnotationsTransformer
metadata: {name: counts}
annotations: {trtllm-sidecar/given-workers: "0", trtllm-sidecar/given-prefills: "0"}
fieldSpecs:
  - {kind: DynamoGraphDeployment, path: metadata/annotations, create: true}
---
# Grove ends an old worker before its successor is ready, so only what spans nodes is left to it.
apiVersion: builtin
kind: PatchTransformer
metadata: {name: without-grove}
target:
  kind: DynamoGraphDeployment
  labelSelector: "!trtllm-sidecar/multinode,!trtllm-sidecar/multinode-prefill"
  annotationSelector: "!nvidia.com/enable-grove"
patch: '[{"op": "add", "path": "/metadata/annotations/nvidia.com~1enable-grove", "value": "false"}]'
---
apiVersion: builtin
kind: ReplacementTransformer
metadata: {name: given-counts}
replacements:
  - source: {kind: Deployment, name: trtllm-worker, fieldPath: spec.replicas}
    targets:
      - select: {kind: DynamoGraphDeployment}
        fieldPaths: ["metadata.annotations.trtllm-sidecar/given-workers"]
  - source: {kind: Deployment, name: trtllm-prefill, fieldPath: spec.replicas}
    targets:
      - select: {kind: DynamoGraphDeployment, labelSelector: trtllm-sidecar/disaggregated}
        fieldPaths: ["metadata.annotations.trtllm-sidecar/given-prefills"]
---
# A count that the overlay does not give is the planner's. The operator starts with 1.
apiVersion: builtin
kind: PatchTransformer
metadata: {name: planner-counts-workers}
target:
  kind: DynamoGraphDeployment
  labelSelector: trtllm-sidecar/planner,!trtllm-sidecar/disaggregated
  annotationSelector: trtllm-sidecar/given-workers=1
patch: '[{"op": "remove", "path": "/spec/components/1/replicas"}]'
---
apiVersion: builtin
kind: PatchTransformer
metadata: {name: planner-counts-prefills}
target:
  kind: DynamoGraphDeployment
  labelSelector: trtllm-sidecar/planner,trtllm-sidecar/disaggregated
  annotationSelector: trtllm-sidecar/given-prefills=1
patch: '[{"op": "remove", "path": "/spec/components/1/replicas"}]'
---
apiVersion: builtin
kind: PatchTransformer
metadata: {name: planner-counts-decodes}
target:
  kind: DynamoGraphDeployment
  labelSelector: trtllm-sidecar/planner,trtllm-sidecar/disaggregated
  annotationSelector: trtllm-sidecar/given-workers=1
patch: '[{"op": "remove", "path": "/spec/components/2/replicas"}]'
---
# Frontends go by a worker's container, as ../bases/operator/worker.yaml explains. A patch would
# put these variables first, and so shift those that users' JSON patches name by their index.
apiVersion: builtin
kind: ReplacementTransformer
metadata: {name: by-container}
replacements:
  - source:
      kind: Deployment
      name: trtllm-worker
      fieldPath: spec.template.spec.initContainers.[name=runtime].env.[name=DYN_KUBE_DISCOVERY_MODE]
    targets:
      - select: {kind: DynamoGraphDeployment}
        fieldPaths: ["spec.components.[name=frontend].podTemplate.spec.containers.[name=main].env.[name=DYN_KUBE_DISCOVERY_MODE]"]
        options: {create: true}
  - source:
      kind: Deployment
      name: trtllm-worker
      fieldPath: spec.template.spec.initContainers.[name=runtime].env.[name=CONTAINER_NAME]
    targets:
      - select: {kind: DynamoGraphDeployment}
        fieldPaths: ["spec.components.[name=frontend].podTemplate.spec.containers.[name=main].env.[name=CONTAINER_NAME]"]
        options: {create: true}
