apiVersion: nvidia.com/v1beta1
kind: DynamoGraphDeployment
metadata:
  name: trtllm
spec:
  backendFramework: trtllm
  components:
    - name: frontend
      type: frontend
      # Dynamo's version. The operator would otherwise take the image's tag for it, which is the
      # sidecar's own version on a worker, and missing where an image is named by its digest.
      runtimeVersionOverride: 1.6.1
    - name: worker
      type: worker
      runtimeVersionOverride: 1.6.1
