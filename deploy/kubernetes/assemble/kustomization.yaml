# The last step of every overlay, under `transformers`. Kustomize runs that after the overlay's own
# patches, images and replicas, so these steps see the finished pods.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - pods.yaml
  - followers.yaml
  - graph.yaml
  - rollouts.yaml
