# Draining nodes takes one frontend and one worker at a time.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: trtllm-frontend
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {trtllm-sidecar/part: frontend}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: trtllm-worker
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchExpressions:
      - {key: trtllm-sidecar/part, operator: In, values: [worker, follower]}
