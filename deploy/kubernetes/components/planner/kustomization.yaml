# Dynamo's planner, which sets the number of workers. It needs the operator.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - patch: |
      apiVersion: nvidia.com/v1beta1
      kind: DynamoGraphDeployment
      metadata:
        name: trtllm
        labels: {trtllm-sidecar/planner: "true"}
  - target: {kind: DynamoGraphDeployment}
    patch: |
      - op: add
        path: /spec/components/-
        value: {name: planner, type: planner, replicas: 1, runtimeVersionOverride: 1.6.1}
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
                  # Any value makes the sidecar publish the forward passes that the planner goes by.
                  - {name: DYN_FORWARDPASS_METRIC_PORT, value: "20380"}
