# A Job cannot change. So it is named as the ConfigMap is, hash and all, and a new model gets a new one.
nameReference:
  - kind: ConfigMap
    fieldSpecs:
      - {kind: Job, path: metadata/name}
