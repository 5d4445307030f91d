# The pods of an engine's further nodes. ../../assemble makes them from the first node's.
apiVersion: v1
kind: PodTemplate
metadata:
  name: trtllm-worker-follower
  annotations: {config.kubernetes.io/local-config: "true"}
template: {}
---
apiVersion: v1
kind: PodTemplate
metadata:
  name: trtllm-prefill-follower
  annotations: {config.kubernetes.io/local-config: "true"}
template: {}
