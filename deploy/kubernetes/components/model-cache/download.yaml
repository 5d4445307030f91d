apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: trtllm-model-cache
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 200Gi}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: trtllm-model
  labels: {trtllm-sidecar/part: download}
spec:
  # So that a later apply, with another image, finds no Job to change.
  ttlSecondsAfterFinished: 120
  template:
    metadata:
      labels: {trtllm-sidecar/part: download}
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      imagePullSecrets:
        - name: trtllm-pull-secret
      securityContext:
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: download
          image: trtllm-sidecar:0.3.0
          command: [bash, /scripts/model-cache.sh, fill]
          envFrom:
            - configMapRef: {name: trtllm-model}
          env:
            - {name: HF_HOME, value: /models}
            - {name: HF_HUB_CACHE, value: /models/hub}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: hf-token-secret, key: HF_TOKEN, optional: true}
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {memory: 16Gi}
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /models}
            - {name: scripts, mountPath: /scripts, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: trtllm-model-cache}
        - name: scripts
          configMap: {name: trtllm-scripts}
        - name: tmp
          emptyDir: {sizeLimit: 1Gi}
