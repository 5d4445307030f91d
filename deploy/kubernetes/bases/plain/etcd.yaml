# Three members, since Dynamo's processes exit when etcd is away for longer than their leases.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: trtllm-discovery
spec:
  replicas: 3
  serviceName: trtllm-discovery
  # No member is ready before a second one runs.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {trtllm-sidecar/part: etcd}
  template:
    metadata:
      labels: {trtllm-sidecar/part: etcd}
    spec:
      automountServiceAccountToken: false
      imagePullSecrets:
        - name: trtllm-pull-secret
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {trtllm-sidecar/part: etcd}
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        fsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: etcd
          image: quay.io/coreos/etcd:v3.5.21
          command: [etcd]
          args:
            - --name=$(POD_NAME)
            - --data-dir=/data/etcd
            - --listen-client-urls=http://0.0.0.0:2379
            - --listen-peer-urls=http://0.0.0.0:2380
            - --advertise-client-urls=http://$(POD_NAME).trtllm-discovery:2379
            - --initial-advertise-peer-urls=http://$(POD_NAME).trtllm-discovery:2380
            - "--initial-cluster=\
              trtllm-discovery-0=http://trtllm-discovery-0.trtllm-discovery:2380,\
              trtllm-discovery-1=http://trtllm-discovery-1.trtllm-discovery:2380,\
              trtllm-discovery-2=http://trtllm-discovery-2.trtllm-discovery:2380"
            - --auto-compaction-retention=1h
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
          readinessProbe:
            httpGet: {path: /health, port: 2379}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 3
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 1Gi}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 4Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: trtllm-discovery
spec:
  clusterIP: None
  # The members find each other by these names in order to become ready.
  publishNotReadyAddresses: true
  selector: {trtllm-sidecar/part: etcd}
  ports:
    - {name: client, port: 2379}
    - {name: peer, port: 2380}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: trtllm-discovery
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {trtllm-sidecar/part: etcd}
