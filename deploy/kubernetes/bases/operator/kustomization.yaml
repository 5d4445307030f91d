# For Dynamo's operator. ../../assemble copies the Deployments into its DynamoGraphDeployment.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../common
  - graph.yaml
configurations:
  - names.yaml
patches:
  - path: frontend.yaml
  - target: {kind: Deployment, labelSelector: trtllm-sidecar/part=worker}
    path: worker.yaml
  - target: {kind: Deployment}
    patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: any
        annotations: {config.kubernetes.io/local-config: "true"}
