# Only the component `planner` puts this to use. The operator adds its account and its probes.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: trtllm-planner
  annotations: {config.kubernetes.io/local-config: "true"}
spec:
  template:
    metadata:
      labels: {trtllm-sidecar/part: planner}
    spec:
      imagePullSecrets:
        - name: trtllm-pull-secret
      securityContext:
        runAsNonRoot: true
        # The image names this user, and a kubelet can check only a number.
        runAsUser: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: main
          image: nvcr.io/nvidia/ai-dynamo/dynamo-planner
          command: [python3, -m, dynamo.planner]
          args:
            - --config
            - >-
              {"backend": "trtllm", "mode": "$(MODE)",
              "optimization_target": "$(OPTIMIZATION_TARGET)", "enable_load_scaling": true,
              "min_endpoint": $(MIN_WORKERS), "max_gpu_budget": $(MAX_GPUS),
              "ttft_ms": $(TTFT_MS), "itl_ms": $(ITL_MS)}
          envFrom:
            - configMapRef: {name: trtllm-planner}
          env:
            - {name: MODE, value: agg}
          resources:
            requests: {cpu: 500m, memory: 1Gi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
