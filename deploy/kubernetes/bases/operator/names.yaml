# Kustomize renames what it generates, so that a change rolls the pods. This tells it where the
# operator's resource holds such names.
nameReference:
  - kind: ConfigMap
    fieldSpecs:
      - {kind: DynamoGraphDeployment, path: spec/components/podTemplate/spec/volumes/configMap/name}
      - {kind: DynamoGraphDeployment, path: spec/components/podTemplate/spec/containers/envFrom/configMapRef/name}
      - {kind: DynamoGraphDeployment, path: spec/components/podTemplate/spec/initContainers/envFrom/configMapRef/name}
      - {kind: DynamoGraphDeployment, path: spec/components/podTemplate/spec/containers/env/valueFrom/configMapKeyRef/name}
      - {kind: DynamoGraphDeployment, path: spec/components/podTemplate/spec/initContainers/env/valueFrom/configMapKeyRef/name}
      - {kind: DynamoGraphDeployment, path: spec/components/roles/podTemplate/spec/volumes/configMap/name}
      - {kind: DynamoGraphDeployment, path: spec/components/roles/podTemplate/spec/containers/envFrom/configMapRef/name}
      - {kind: DynamoGraphDeployment, path: spec/components/roles/podTemplate/spec/initContainers/envFrom/configMapRef/name}
      - {kind: DynamoGraphDeployment, path: spec/components/roles/podTemplate/spec/containers/env/valueFrom/configMapKeyRef/name}
      - {kind: DynamoGraphDeployment, path: spec/components/roles/podTemplate/spec/initContainers/env/valueFrom/configMapKeyRef/name}
  - kind: Secret
    fieldSpecs:
      - {kind: DynamoGraphDeployment, path: spec/components/podTemplate/spec/volumes/secret/secretName}
      - {kind: DynamoGraphDeployment, path: spec/components/podTemplate/spec/imagePullSecrets/name}
      - {kind: DynamoGraphDeployment, path: spec/components/podTemplate/spec/containers/envFrom/secretRef/name}
      - {kind: DynamoGraphDeployment, path: spec/components/podTemplate/spec/initContainers/envFrom/secretRef/name}
      - {kind: DynamoGraphDeployment, path: spec/components/podTemplate/spec/containers/env/valueFrom/secretKeyRef/name}
      - {kind: DynamoGraphDeployment, path: spec/components/podTemplate/spec/initContainers/env/valueFrom/secretKeyRef/name}
      - {kind: DynamoGraphDeployment, path: spec/components/roles/podTemplate/spec/volumes/secret/secretName}
      - {kind: DynamoGraphDeployment, path: spec/components/roles/podTemplate/spec/imagePullSecrets/name}
      - {kind: DynamoGraphDeployment, path: spec/components/roles/podTemplate/spec/containers/envFrom/secretRef/name}
      - {kind: DynamoGraphDeployment, path: spec/components/roles/podTemplate/spec/initContainers/envFrom/secretRef/name}
      - {kind: DynamoGraphDeployment, path: spec/components/roles/podTemplate/spec/containers/env/valueFrom/secretKeyRef/name}
      - {kind: DynamoGraphDeployment, path: spec/components/roles/podTemplate/spec/initContainers/env/valueFrom/secretKeyRef/name}
  - kind: PersistentVolumeClaim
    fieldSpecs:
      - {kind: DynamoGraphDeployment, path: spec/components/podTemplate/spec/volumes/persistentVolumeClaim/claimName}
      - {kind: DynamoGraphDeployment, path: spec/components/roles/podTemplate/spec/volumes/persistentVolumeClaim/claimName}
  - kind: ServiceAccount
    fieldSpecs:
      - {kind: DynamoGraphDeployment, path: spec/components/podTemplate/spec/serviceAccountName}
      - {kind: DynamoGraphDeployment, path: spec/components/roles/podTemplate/spec/serviceAccountName}
