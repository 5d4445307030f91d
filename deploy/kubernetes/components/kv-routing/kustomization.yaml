# Sends each request to the worker that has most of its prompt cached.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: trtllm-frontend}
      spec:
        template:
          spec:
            containers:
              - name: main
                env:
                  - {name: DYN_ROUTER_MODE, value: kv}
                  # Each frontend also counts the load that the others have sent.
                  - {name: DYN_ROUTER_REPLICA_SYNC, value: "true"}
  - target: {kind: Deployment, labelSelector: trtllm-sidecar/part=worker}
    patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: any}
      spec:
        template:
          spec:
            initContainers:
              - name: runtime
                env:
                  - {name: DYN_TRTLLM_PUBLISH_KV_EVENTS, value: "true"}
