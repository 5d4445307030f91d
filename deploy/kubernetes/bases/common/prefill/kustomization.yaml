# A prefill worker. Only the component `disaggregated` puts it to use.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../template
patches:
  - target: {kind: Deployment}
    path: prefill.yaml
    options: {allowNameChange: true}
