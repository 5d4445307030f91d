# Copies each Deployment into the operator's DynamoGraphDeployment, if there is one. The components
# label that with what it has.
apiVersion: builtin
kind: ReplacementTransformer
metadata: {name: frontend-and-planner}
replacements:
  - source: {kind: Deployment, name: trtllm-frontend, fieldPath: spec.replicas}
    targets:
      - select: {kind: DynamoGraphDeployment}
        fieldPaths: ["spec.components.[name=frontend].replicas"]
        options: {create: true}
  - source: {kind: Deployment, name: trtllm-frontend, fieldPath: spec.template}
    targets:
      - select: {kind: DynamoGraphDeployment}
        fieldPaths: ["spec.components.[name=frontend].podTemplate"]
        options: {create: true}
  - source: {kind: Deployment, name: trtllm-planner, fieldPath: spec.template}
    targets:
      - select: {kind: DynamoGraphDeployment, labelSelector: "trtllm-sidecar/planner"}
        fieldPaths: ["spec.components.[name=planner].podTemplate"]
        options: {create: true}
---
apiVersion: builtin
kind: ReplacementTransformer
metadata: {name: worker}
replacements:
  - source: {kind: Deployment, name: trtllm-worker, fieldPath: spec.replicas}
    targets:
      - select: {kind: DynamoGraphDeployment}
        fieldPaths: ["spec.components.[name=worker|decode].replicas"]
        options: {create: true}
  - source:
      kind: Deployment
      name: trtllm-worker
      fieldPath: spec.template.spec.volumes.[name=engine-shm].emptyDir.sizeLimit
    targets:
      - select: {kind: DynamoGraphDeployment}
        fieldPaths: ["spec.components.[name=worker|decode].sharedMemorySize"]
        options: {create: true}
  # On one node.
  - source: {kind: Deployment, name: trtllm-worker, fieldPath: spec.template}
    targets:
      - select: {kind: DynamoGraphDeployment, labelSelector: "!trtllm-sidecar/multinode"}
        fieldPaths: ["spec.components.[name=worker|decode].podTemplate"]
        options: {create: true}
  # On several.
  - source:
      kind: Deployment
      name: trtllm-worker
      fieldPath: spec.template.metadata.annotations.trtllm-sidecar/nodes
    targets:
      - select: {kind: DynamoGraphDeployment, labelSelector: "trtllm-sidecar/multinode"}
        fieldPaths: ["spec.components.[name=worker|decode].multinode.nodeCount"]
        options: {create: true}
  - source: {kind: Deployment, name: trtllm-worker, fieldPath: spec.template}
    targets:
      - select: {kind: DynamoGraphDeployment, labelSelector: "trtllm-sidecar/multinode"}
        fieldPaths: ["spec.components.[name=worker|decode].roles.[name=leader].podTemplate"]
        options: {create: true}
  - source: {kind: PodTemplate, name: trtllm-worker-follower, fieldPath: template}
    targets:
      - select: {kind: DynamoGraphDeployment, labelSelector: "trtllm-sidecar/multinode"}
        fieldPaths: ["spec.components.[name=worker|decode].roles.[name=worker].podTemplate"]
        options: {create: true}
---
apiVersion: builtin
kind: ReplacementTransformer
metadata: {name: prefill}
replacements:
  - source: {kind: Deployment, name: trtllm-prefill, fieldPath: spec.replicas}
    targets:
      - select: {kind: DynamoGraphDeployment, labelSelector: "trtllm-sidecar/disaggregated"}
        fieldPaths: ["spec.components.[name=prefill].replicas"]
        options: {create: true}
  - source:
      kind: Deployment
      name: trtllm-prefill
      fieldPath: spec.template.spec.volumes.[name=engine-shm].emptyDir.sizeLimit
    targets:
      - select: {kind: DynamoGraphDeployment, labelSelector: "trtllm-sidecar/disaggregated"}
        fieldPaths: ["spec.components.[name=prefill].sharedMemorySize"]
        options: {create: true}
  # On one node.
  - source: {kind: Deployment, name: trtllm-prefill, fieldPath: spec.template}
    targets:
      - select:
          kind: DynamoGraphDeployment
          labelSelector: trtllm-sidecar/disaggregated,!trtllm-sidecar/multinode-prefill
        fieldPaths: ["spec.components.[name=prefill].podTemplate"]
        options: {create: true}
  # On several.
  - source:
      kind: Deployment
      name: trtllm-prefill
      fieldPath: spec.template.metadata.annotations.trtllm-sidecar/nodes
    targets:
      - select: {kind: DynamoGraphDeployment, labelSelector: "trtllm-sidecar/multinode-prefill"}
        fieldPaths: ["spec.components.[name=prefill].multinode.nodeCount"]
        options: {create: true}
  - source: {kind: Deployment, name: trtllm-prefill, fieldPath: spec.template}
    targets:
      - select: {kind: DynamoGraphDeployment, labelSelector: "trtllm-sidecar/multinode-prefill"}
        fieldPaths: ["spec.components.[name=prefill].roles.[name=leader].podTemplate"]
        options: {create: true}
  - source: {kind: PodTemplate, name: trtllm-prefill-follower, fieldPath: template}
    targets:
      - select: {kind: DynamoGraphDeployment, labelSelector: "trtllm-sidecar/multinode-prefill"}
        fieldPaths: ["spec.components.[name=prefill].roles.[name=worker].podTemplate"]
        options: {create: true}
