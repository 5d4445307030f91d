# Downloads the model once, to a volume that all workers read. They then need no internet.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - download.yaml
configurations:
  - names.yaml
patches:
  - target: {kind: Deployment, labelSelector: trtllm-sidecar/part=worker}
    patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: any
        labels: {trtllm-sidecar/model-cache: "true"}
      spec:
        template:
          spec:
            initContainers:
              - name: wait-for-model
                image: trtllm-sidecar:0.3.0
                command: [bash, /scripts/model-cache.sh, wait]
                envFrom:
                  - configMapRef: {name: trtllm-model}
                env:
                  - {name: HF_HUB_CACHE, value: /models/hub}
                resources:
                  requests: {cpu: 10m, memory: 16Mi}
                  limits: {memory: 64Mi}
                securityContext:
                  runAsNonRoot: true
                  runAsUser: 1000
                  readOnlyRootFilesystem: true
                  allowPrivilegeEscalation: false
                  capabilities: {drop: [ALL]}
                volumeMounts:
                  - {name: models, mountPath: /models, readOnly: true}
                  - {name: scripts, mountPath: /scripts, readOnly: true}
              - name: runtime
                env:
                  - {name: HF_HUB_CACHE, value: /models/hub}
                  - {name: HF_HUB_OFFLINE, value: "1"}
                volumeMounts:
                  - {name: models, mountPath: /models, readOnly: true}
            containers:
              - name: main
                env:
                  - {name: HF_HUB_CACHE, value: /models/hub}
                  - {name: HF_HUB_OFFLINE, value: "1"}
                volumeMounts:
                  - {name: models, mountPath: /models, readOnly: true}
            volumes:
              - name: models
                persistentVolumeClaim: {claimName: trtllm-model-cache, readOnly: true}
              - name: scripts
                configMap: {name: trtllm-scripts}
