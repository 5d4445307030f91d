apiVersion: nvidia.com/v1beta1
kind: DynamoGraphDeployment
metadata:
  name: trtllm
spec:
  backendFramework: trtllm
  components:
    - name: frontend
      type: frontend
      replicas: 1
    - name: worker
      type: worker
      replicas: 1
      # Dynamo's version. The operator would otherwise take the sidecar image's tag for it.
      runtimeVersionOverride: 1.6.1
