apiVersion: v1
kind: PodTemplate
metadata:
  name: frontend
  annotations:
    config.kubernetes.io/local-config: "true"
template:
  metadata:
    labels:
      app.kubernetes.io/part-of: trtllm-sidecar
      app.kubernetes.io/component: frontend
  spec:
    # As long as a worker's, so that open streams can finish.
    terminationGracePeriodSeconds: 150
    securityContext:
      seccompProfile: {type: RuntimeDefault}
    containers:
      - name: main
        image: nvcr.io/nvidia/ai-dynamo/dynamo-frontend
        command: [python3, -m, dynamo.frontend]
        env:
          # Without this, a request that a worker's fault or drain cuts short is lost.
          - {name: DYN_MIGRATION_LIMIT, value: "3"}
          - {name: DYN_TOKEN_IDS_AS_BYTES, value: "1"}
          - name: HF_TOKEN
            valueFrom:
              secretKeyRef: {name: hf-token-secret, key: HF_TOKEN, optional: true}
        ports:
          - {name: http, containerPort: 8000}
        # The Service needs a moment to stop sending to this pod.
        lifecycle:
          preStop:
            exec: {command: [sleep, "5"]}
        resources:
          requests: {cpu: "2", memory: 2Gi}
          limits: {memory: 8Gi}
        securityContext:
          allowPrivilegeEscalation: false
          capabilities: {drop: [ALL]}
