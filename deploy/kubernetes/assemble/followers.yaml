# A follower is a copy of its leader's pod that runs ranks, and relays their KV events.
apiVersion: builtin
kind: ReplacementTransformer
metadata: {name: copy-leaders}
replacements:
  - source: {kind: Deployment, name: trtllm-worker, fieldPath: spec.template}
    targets:
      - select: {kind: PodTemplate, name: trtllm-worker-follower}
        fieldPaths: ["template"]
  - source: {kind: Deployment, name: trtllm-prefill, fieldPath: spec.template}
    targets:
      - select: {kind: PodTemplate, name: trtllm-prefill-follower}
        fieldPaths: ["template"]
---
apiVersion: builtin
kind: PatchTransformer
metadata: {name: make-followers}
target: {kind: PodTemplate, name: trtllm-.*-follower}
patch: |
  apiVersion: v1
  kind: PodTemplate
  metadata: {name: any}
  template:
    metadata:
      labels: {trtllm-sidecar/part: follower}
      annotations: {trtllm-sidecar/follower: "true"}
    spec:
      containers:
        - name: main
          args: [follow]
          # The leader's probes cover all ranks.
          startupProbe: null
          livenessProbe: null
          readinessProbe: null
          # The ranks must outlast the leader's drain.
          lifecycle:
            preStop:
              exec: {command: [bash, /scripts/mpi-launch.sh, wait]}
---
# A relay is ready as soon as it runs: Grove starts the leader only when its followers are ready.
apiVersion: builtin
kind: ReplacementTransformer
metadata: {name: ready-when-live}
replacements:
  - source:
      kind: PodTemplate
      name: trtllm-worker-follower
      fieldPath: template.spec.initContainers.[name=runtime].livenessProbe
    targets:
      - select: {kind: PodTemplate, name: trtllm-worker-follower}
        fieldPaths: ["template.spec.initContainers.[name=runtime].readinessProbe"]
  - source:
      kind: PodTemplate
      name: trtllm-prefill-follower
      fieldPath: template.spec.initContainers.[name=runtime].livenessProbe
    targets:
      - select: {kind: PodTemplate, name: trtllm-prefill-follower}
        fieldPaths: ["template.spec.initContainers.[name=runtime].readinessProbe"]
