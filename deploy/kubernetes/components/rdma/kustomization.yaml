# KV transfers over RDMA. It needs a device plugin that offers rdma/ib, and adds two capabilities.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: Deployment, labelSelector: trtllm-sidecar/part=worker}
    patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: any}
      spec:
        template:
          spec:
            containers:
              - name: main
                resources:
                  limits: {rdma/ib: "1"}
                securityContext:
                  capabilities:
                    add: [IPC_LOCK, SYS_RESOURCE]
