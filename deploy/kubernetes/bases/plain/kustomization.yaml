# Aggregated workers with no operator, CRD or RBAC. They are discovered through etcd.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../common
  - frontend-service.yaml
  - etcd.yaml
configMapGenerator:
  # What the operator would set.
  - name: trtllm-dynamo
    literals:
      - DYN_DISCOVERY_BACKEND=etcd
      - ETCD_ENDPOINTS=http://trtllm-discovery-0.trtllm-discovery:2379,http://trtllm-discovery-1.trtllm-discovery:2379,http://trtllm-discovery-2.trtllm-discovery:2379
      - DYN_REQUEST_PLANE=tcp
      - DYN_EVENT_PLANE=zmq
patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: trtllm-frontend}
      spec:
        template:
          spec:
            automountServiceAccountToken: false
            containers:
              - name: main
                envFrom:
                  - configMapRef: {name: trtllm-dynamo}
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: trtllm-worker}
      spec:
        template:
          spec:
            automountServiceAccountToken: false
            initContainers:
              - name: runtime
                envFrom:
                  - configMapRef: {name: trtllm-model}
                  - configMapRef: {name: trtllm-dynamo}
                env:
                  # Each version of the pod has its own Dynamo namespace, and so its own model card.
                  - name: DYN_NAMESPACE_WORKER_SUFFIX
                    valueFrom:
                      fieldRef:
                        fieldPath: metadata.labels['pod-template-hash']
