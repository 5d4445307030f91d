# A prefill engine has 2 nodes with 2 GPUs each.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: trtllm-prefill
spec:
  template:
    metadata:
      annotations: {trtllm-sidecar/nodes: "2"}
    spec:
      containers:
        - name: main
          resources:
            requests: {cpu: "8", memory: 200Gi}
            limits: {nvidia.com/gpu: 2}
      volumes:
        - name: engine-shm
          emptyDir: {sizeLimit: 16Gi}
---
# A decode engine has 2 nodes with 8 GPUs each.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: trtllm-worker
spec:
  template:
    metadata:
      annotations: {trtllm-sidecar/nodes: "2"}
    spec:
      containers:
        - name: main
          resources:
            requests: {cpu: "32", memory: 800Gi}
            limits: {nvidia.com/gpu: 8}
      volumes:
        - name: engine-shm
          emptyDir: {sizeLimit: 64Gi}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: trtllm-model-cache
spec:
  storageClassName: shared-files
  resources:
    requests: {storage: 600Gi}
