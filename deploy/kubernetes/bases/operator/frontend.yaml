apiVersion: apps/v1
kind: Deployment
metadata:
  name: trtllm-frontend
spec:
  template:
    metadata:
      labels:
        nvidia.com/dynamo-discovery-backend: kubernetes
        nvidia.com/dynamo-discovery-enabled: "true"
      annotations:
        nvidia.com/deployment-rolling-update-max-surge: 100%
        nvidia.com/deployment-rolling-update-max-unavailable: "0"
