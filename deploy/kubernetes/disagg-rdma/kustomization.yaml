# KV transfers over RDMA. It needs a device plugin that offers rdma/ib, and adds two capabilities.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  # Or ../disagg-kv.
  - ../disagg
patches:
  - target: {kind: DynamoGraphDeployment}
    patch: |
      - op: add
        path: /spec/components/1/podTemplate/spec/containers/0/resources/limits/rdma~1ib
        value: "1"
      - op: add
        path: /spec/components/1/podTemplate/spec/containers/0/securityContext/capabilities/add
        value: [IPC_LOCK, SYS_RESOURCE]
      - op: add
        path: /spec/components/2/podTemplate/spec/containers/0/resources/limits/rdma~1ib
        value: "1"
      - op: add
        path: /spec/components/2/podTemplate/spec/containers/0/securityContext/capabilities/add
        value: [IPC_LOCK, SYS_RESOURCE]
