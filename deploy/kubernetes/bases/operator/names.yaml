# A changed ConfigMap gets a new name, which rolls the pods. This tells kustomize where it is named.
nameReference:
  - kind: ConfigMap
    fieldSpecs:
      - kind: DynamoGraphDeployment
        path: spec/components/podTemplate/spec/volumes/configMap/name
      - kind: DynamoGraphDeployment
        path: spec/components/podTemplate/spec/containers/envFrom/configMapRef/name
      - kind: DynamoGraphDeployment
        path: spec/components/podTemplate/spec/initContainers/envFrom/configMapRef/name
      - kind: DynamoGraphDeployment
        path: spec/components/roles/podTemplate/spec/volumes/configMap/name
      - kind: DynamoGraphDeployment
        path: spec/components/roles/podTemplate/spec/containers/envFrom/configMapRef/name
      - kind: DynamoGraphDeployment
        path: spec/components/roles/podTemplate/spec/initContainers/envFrom/configMapRef/name
