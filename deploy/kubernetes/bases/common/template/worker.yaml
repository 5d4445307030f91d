# A worker of any role. ../worker and ../prefill each take a copy.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: template
  labels: {trtllm-sidecar/part: worker}
  annotations: {trtllm-sidecar/given-name: ""}
spec:
  replicas: 1
  # A new worker serves before an old one drains, so a rollout needs one worker's spare GPUs.
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  # Time for the frontends to load a new model card.
  minReadySeconds: 20
  progressDeadlineSeconds: 2400
  selector:
    matchLabels:
      app.kubernetes.io/part-of: trtllm-sidecar
      app.kubernetes.io/component: worker
  template:
    metadata:
      labels:
        app.kubernetes.io/part-of: trtllm-sidecar
        app.kubernetes.io/component: worker
        trtllm-sidecar/part: worker
      annotations:
        # ../../../assemble copies the GPU limit here, where a container can read it.
        trtllm-sidecar/gpus: "1"
        trtllm-sidecar/nodes: "1"
    spec:
      # The drain's 5 + 600 s, and time for the engine to stop after it.
      terminationGracePeriodSeconds: 630
      imagePullSecrets:
        - name: trtllm-pull-secret
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {trtllm-sidecar/part: worker}
      securityContext:
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        # The sidecar. This name puts Dynamo's operator in sidecar mode.
        - name: runtime
          image: trtllm-sidecar
          restartPolicy: Always
          command: [trtllm-sidecar]
          args:
            # The operator tells the planner this name, and expands no variable in it.
            # So ../../../assemble writes it out.
            - --served-model-name=NAME
            - --model-path=$(MODEL)
            - --grpc-endpoint=127.0.0.1:30001
            # Where the planner looks. The operator would name it `worker`.
            - --component=backend
            - --extra-engine-args=/config/engine.yaml
            - --write-engine-args=/generated/engine.yaml
            - --probe-port=9091
          envFrom:
            - configMapRef: {name: trtllm-model}
          env:
            - {name: DYN_SYSTEM_PORT, value: "9090"}
            - {name: HOME, value: /tmp}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: hf-token-secret, key: HF_TOKEN, optional: true}
            # For Kubernetes discovery, as ../../operator/worker.yaml explains. Dynamo cannot go by
            # an init container. With the name `main`, the worker has its pod's id.
            - {name: DYN_KUBE_DISCOVERY_MODE, value: container}
            - {name: CONTAINER_NAME, value: main}
            # The sidecar writes it into the engine's config.
            - {name: TRTLLM_CONTEXT_LENGTH, value: $(CONTEXT_LENGTH)}
            - name: DYN_SIDECAR_MEMORY_LIMIT_MIB
              valueFrom:
                resourceFieldRef: {resource: limits.memory, divisor: 1Mi}
          ports:
            - {name: system, containerPort: 9090}
            - {name: probes, containerPort: 9091}
          # The engine starts only once this has passed, by when its config has been written.
          startupProbe:
            httpGet: {path: /live, port: 9091}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 30
          livenessProbe:
            httpGet: {path: /live, port: 9091}
            periodSeconds: 5
            timeoutSeconds: 4
            failureThreshold: 3
          readinessProbe:
            httpGet: {path: /ready, port: 9091}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 3
          resources:
            # No CPU limit: throttling would hold up every stream.
            requests: {cpu: "1", memory: 512Mi}
            # The sidecar keeps within this, by DYN_SIDECAR_MEMORY_LIMIT_MIB.
            limits: {memory: 1Gi}
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: engine-config, mountPath: /config, readOnly: true}
            - {name: generated, mountPath: /generated}
            - {name: sidecar-tmp, mountPath: /tmp}
      containers:
        # The engine. Its port has no authentication, so it stays on loopback, and the sidecar
        # answers its probes.
        - name: main
          image: nvcr.io/nvidia/tensorrt-llm/release
          command: [trtllm-serve]
          args:
            - $(MODEL)
            - --grpc
            - --grpc-protocol=openengine
            - --host=127.0.0.1
            - --port=30001
            - --served_model_name=$(MODEL)
            - --config=/generated/engine.yaml
            - --openengine-enable-load-metrics
          envFrom:
            - configMapRef: {name: trtllm-model}
          env:
            # With one GPU, the engine would otherwise spawn an MPI process, which fails in a pod.
            - {name: TLLM_WORKER_USE_SINGLE_PROCESS, value: "1"}
            - {name: PRTE_ALLOW_RUN_AS_ROOT, value: "1"}
            - {name: PRTE_ALLOW_RUN_AS_ROOT_CONFIRM, value: "1"}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: hf-token-secret, key: HF_TOKEN, optional: true}
          # 30 minutes to load the model and make a token. Unlike /ready, this route passes while
          # a model card conflicts, which a restart of the engine would not mend.
          startupProbe:
            httpGet: {path: /engine/ready, port: 9091}
            periodSeconds: 5
            timeoutSeconds: 4
            failureThreshold: 360
          # Two minutes, so that a restart of the sidecar does not take the engine with it.
          livenessProbe:
            httpGet: {path: /engine/live, port: 9091}
            periodSeconds: 10
            timeoutSeconds: 4
            failureThreshold: 12
          # Kubernetes stops the engine before its sidecar, so the drain must start here.
          lifecycle:
            preStop:
              exec:
                command:
                  - python3
                  - -c
                  - |
                    from http.client import HTTPConnection
                    sidecar = HTTPConnection("127.0.0.1", 9091)
                    sidecar.request("POST", "/drain")
                    raise SystemExit(sidecar.getresponse().status != 200)
          resources:
            requests: {cpu: "4", memory: 24Gi, ephemeral-storage: 10Gi}
            limits: {nvidia.com/gpu: "1"}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [NET_RAW]}
          volumeMounts:
            - {name: engine-config, mountPath: /config, readOnly: true}
            - {name: generated, mountPath: /generated, readOnly: true}
            - {name: engine-shm, mountPath: /dev/shm}
      volumes:
        - name: engine-config
          configMap: {name: trtllm-engine}
        - name: generated
          emptyDir: {sizeLimit: 16Mi}
        - name: sidecar-tmp
          emptyDir: {sizeLimit: 1Gi}
        # The operator mounts its own in place of this one, and is told this size.
        - name: engine-shm
          emptyDir: {medium: Memory, sizeLimit: 10Gi}
