# What every variant shares. The two pod templates are copied into it, and not applied themselves.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - frontend.yaml
  - worker.yaml
  - network-policy.yaml
configMapGenerator:
  # The engine and its sidecar both read these, so they cannot disagree.
  - name: trtllm-model
    literals:
      - MODEL=Qwen/Qwen3-0.6B
      - CONTEXT_LENGTH=4096
images:
  # Build deploy/Dockerfile, push it, and name it here.
  - name: trtllm-sidecar
    newName: trtllm-sidecar
    newTag: 0.1.0
  - name: nvcr.io/nvidia/tensorrt-llm/release
    newTag: 1.4.0rc3.dev202610290007
  - name: nvcr.io/nvidia/ai-dynamo/dynamo-frontend
    newTag: 1.6.1
