# A sidecar's page also holds its engine's metrics, since the engine listens on loopback only.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: trtllm-sidecar
spec:
  selector:
    matchExpressions:
      - {key: trtllm-sidecar/part, operator: In, values: [worker, follower]}
  podMetricsEndpoints:
    - port: system
      path: /metrics
      interval: 15s
      relabelings:
        - {targetLabel: job, replacement: trtllm-sidecar}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: trtllm-frontend
spec:
  selector:
    matchLabels: {trtllm-sidecar/part: frontend}
  podMetricsEndpoints:
    - port: http
      path: /metrics
      interval: 15s
      relabelings:
        - {targetLabel: job, replacement: trtllm-frontend}
        # The planner finds its deployment's traffic by this label.
        - sourceLabels: [__meta_kubernetes_pod_label_nvidia_com_dynamo_namespace]
          targetLabel: dynamo_namespace
