apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: trtllm-sidecar
spec:
  selector:
    matchLabels:
      app.kubernetes.io/part-of: trtllm-sidecar
      app.kubernetes.io/component: worker
  podMetricsEndpoints:
    - port: system
      path: /metrics
      interval: 15s
      relabelings:
        - {targetLabel: job, replacement: trtllm-sidecar}
