# Copies the pod templates into a DynamoGraphDeployment. List parts that patch them before this one.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - graph.yaml
configurations:
  - names.yaml
replacements:
  - source: {kind: PodTemplate, name: frontend, fieldPath: template}
    targets:
      - select: {kind: DynamoGraphDeployment}
        fieldPaths: ["spec.components.[name=frontend].podTemplate"]
        options: {create: true}
  - source: {kind: PodTemplate, name: worker, fieldPath: template}
    targets:
      - select: {kind: DynamoGraphDeployment}
        fieldPaths: ["spec.components.[name=worker].podTemplate"]
        options: {create: true}
