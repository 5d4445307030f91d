# One member with no lasting storage. For production, point ETCD_ENDPOINTS at a replicated etcd.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: trtllm-etcd
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels:
      app.kubernetes.io/part-of: trtllm-sidecar
      app.kubernetes.io/component: etcd
  template:
    metadata:
      labels:
        app.kubernetes.io/part-of: trtllm-sidecar
        app.kubernetes.io/component: etcd
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: etcd
          image: quay.io/coreos/etcd:v3.5.21
          command:
            - etcd
            - --data-dir=/data/etcd
            - --listen-client-urls=http://0.0.0.0:2379
            - --advertise-client-urls=http://trtllm-etcd:2379
          readinessProbe:
            httpGet: {path: /health, port: 2379}
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 1Gi}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
      volumes:
        - name: data
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: trtllm-etcd
spec:
  selector:
    app.kubernetes.io/part-of: trtllm-sidecar
    app.kubernetes.io/component: etcd
  ports:
    - {name: client, port: 2379}
