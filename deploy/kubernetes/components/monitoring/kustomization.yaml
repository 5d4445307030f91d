# Scraping, alerts and a dashboard, and the engine's own metrics.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - ../../../monitoring
patches:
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
                  - {name: DYN_TRTLLM_PUBLISH_METRICS, value: "true"}
  # Dynamo's own PodMonitors would scrape the same pods, and the planner would count them twice.
  - target: {kind: DynamoGraphDeployment}
    patch: |
      apiVersion: nvidia.com/v1beta1
      kind: DynamoGraphDeployment
      metadata:
        name: any
        annotations: {nvidia.com/enable-metrics: "false"}
