apiVersion: nvidia.com/v1beta1
kind: DynamoGraphDeployment
metadata:
  name: trtllm
spec:
  backendFramework: trtllm
  components:
    - name: frontend
      type: frontend
    - name: worker
      type: worker
      # Dynamo's version. The operator would otherwise take the sidecar image's tag for it.
      runtimeVersionOverride: 1.6.1
