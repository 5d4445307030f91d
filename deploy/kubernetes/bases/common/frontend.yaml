apiVersion: apps/v1
kind: Deployment
metadata:
  name: trtllm-frontend
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 100%, maxUnavailable: 0}
  # A new pod waits for a worker.
  progressDeadlineSeconds: 2400
  # A selector cannot change. All others use our own labels, since Grove overwrites these two.
  selector:
    matchLabels:
      app.kubernetes.io/part-of: trtllm-sidecar
      app.kubernetes.io/component: frontend
  template:
    metadata:
      labels:
        app.kubernetes.io/part-of: trtllm-sidecar
        app.kubernetes.io/component: frontend
        trtllm-sidecar/part: frontend
    spec:
      # As long as a worker's, so that open streams can finish.
      terminationGracePeriodSeconds: 630
      imagePullSecrets:
        - name: trtllm-pull-secret
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {trtllm-sidecar/part: frontend}
      securityContext:
        runAsNonRoot: true
        # The image names this user, and a kubelet can check only a number.
        runAsUser: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: main
          image: nvcr.io/nvidia/ai-dynamo/dynamo-frontend
          command: [python3]
          args: [-m, dynamo.frontend]
          env:
            - {name: DYN_HTTP_PORT, value: "8000"}
            # Without this, a request that a worker's fault or drain cuts short is lost.
            - {name: DYN_MIGRATION_LIMIT, value: "3"}
            # Without this, it cuts its open streams 5 s after SIGTERM.
            - {name: DYN_HTTP_GRACEFUL_SHUTDOWN_TIMEOUT_SECS, value: "620"}
            - {name: DYN_TOKEN_IDS_AS_BYTES, value: "1"}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: hf-token-secret, key: HF_TOKEN, optional: true}
            - {name: DYN_ENABLE_ANTHROPIC_API, value: "1"}
            # A stream's status waits for its first chunk, so that a worker's refusal is a 400.
            - {name: DYN_HTTP_PRE_COMMIT_ERROR_PEEK_MS, value: "4000"}
            # It sends nothing of a tool call until that is whole, and proxies would hang up.
            - {name: DYN_HTTP_SSE_KEEP_ALIVE_INTERVAL_MS, value: "10000"}
            # Any client could otherwise set busy thresholds.
            - {name: DYN_DISABLE_FRONTEND_ADMIN_API, value: "1"}
          ports:
            - {name: http, containerPort: 8000}
          # A new pod would answer 404 until it has loaded the model's files from a worker.
          startupProbe:
            exec:
              command:
                - python3
                - -c
                - |
                  import json
                  from http.client import HTTPConnection
                  frontend = HTTPConnection("127.0.0.1", 8000)
                  frontend.request("GET", "/v1/models")
                  raise SystemExit(not json.load(frontend.getresponse())["data"])
            periodSeconds: 2
            timeoutSeconds: 4
            failureThreshold: 1200
          readinessProbe:
            httpGet: {path: /live, port: 8000}
            periodSeconds: 2
            timeoutSeconds: 2
            successThreshold: 2
            failureThreshold: 3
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
