# Their pod templates come from ../parts/base.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: trtllm-frontend
spec:
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/part-of: trtllm-sidecar
      app.kubernetes.io/component: frontend
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: trtllm-worker
spec:
  replicas: 1
  # A new worker serves before an old one drains, so a rollout needs one spare GPU.
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  progressDeadlineSeconds: 2400
  selector:
    matchLabels:
      app.kubernetes.io/part-of: trtllm-sidecar
      app.kubernetes.io/component: worker
---
apiVersion: v1
kind: Service
metadata:
  name: trtllm-frontend
spec:
  selector:
    app.kubernetes.io/part-of: trtllm-sidecar
    app.kubernetes.io/component: frontend
  ports:
    - {name: http, port: 8000}
