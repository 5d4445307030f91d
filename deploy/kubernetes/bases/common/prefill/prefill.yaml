apiVersion: apps/v1
kind: Deployment
metadata:
  name: trtllm-prefill
  annotations: {config.kubernetes.io/local-config: "true"}
spec:
  template:
    spec:
      initContainers:
        - name: runtime
          env:
            - {name: DYN_DISAGGREGATION_MODE, value: prefill}
            - {name: DYN_TRTLLM_OVERRIDE_ENGINE_ARGS, value: "@/config/prefill.yaml"}
