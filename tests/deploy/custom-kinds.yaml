# Our own small schemas, with the fields that we use and the rules that upstream's source states.
# They are not NVIDIA's or the Prometheus operator's, which no package has.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: dynamoworkermetadatas.nvidia.com}
spec:
  group: nvidia.com
  scope: Namespaced
  names: {kind: DynamoWorkerMetadata, plural: dynamoworkermetadatas}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          x-kubernetes-preserve-unknown-fields: true
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: dynamographdeployments.nvidia.com}
spec:
  group: nvidia.com
  scope: Namespaced
  names: {kind: DynamoGraphDeployment, plural: dynamographdeployments}
  versions:
    - name: v1beta1
      served: true
      storage: true
      subresources: {status: {}}
      schema:
        openAPIV3Schema:
          type: object
          properties:
            status: {type: object, x-kubernetes-preserve-unknown-fields: true}
            spec:
              type: object
              properties:
                backendFramework: {type: string, enum: [trtllm]}
                components:
                  type: array
                  x-kubernetes-validations:
                    - rule: >-
                        self.size() == oldSelf.size() &&
                        self.all(new, oldSelf.exists(old, old.name == new.name))
                      message: no component can be added, removed or renamed
                  maxItems: 10
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [name]
                  items:
                    type: object
                    required: [name, type]
                    x-kubernetes-validations:
                      - rule: has(self.podTemplate) != has(self.roles)
                        message: a component needs either a podTemplate or roles
                      - rule: has(self.multinode) == has(self.roles)
                        message: multinode needs roles
                      - rule: has(self.runtimeVersionOverride) || self.type in ['frontend', 'planner']
                        message: the sidecar's tag is not Dynamo's version
                      - rule: >-
                          has(self.runtimeVersionOverride) || !has(self.podTemplate) ||
                          self.podTemplate.spec.containers[0].image.matches(':[0-9]+[.][0-9]+[.][^@]+$')
                        message: an image whose tag is no version needs runtimeVersionOverride
                      - rule: >-
                          (has(self.multinode) ? self.multinode.nodeCount : 1) ==
                          (has(oldSelf.multinode) ? oldSelf.multinode.nodeCount : 1)
                        message: the number of nodes is immutable
                      - rule: self.type == oldSelf.type
                        message: type is immutable
                    properties:
                      name: {type: string, maxLength: 63, pattern: "^[A-Za-z0-9-]+$"}
                      type:
                        type: string
                        enum: [frontend, worker, prefill, decode, planner]
                      replicas: {type: integer, minimum: 0, default: 1}
                      runtimeVersionOverride: {type: string, pattern: '^\d+\.\d+\.\d+$'}
                      sharedMemorySize: {type: string, pattern: '^\d+[MG]i$'}
                      multinode:
                        type: object
                        required: [nodeCount]
                        properties:
                          nodeCount: {type: integer, minimum: 2}
                      # The API server judges the rest of it as a Pod.
                      podTemplate: &pod
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                        required: [spec]
                        properties:
                          spec:
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                            x-kubernetes-validations:
                              - rule: self.containers.exists(c, c.name == 'main')
                                message: a container must be named main
                            properties:
                              containers: &containers
                                type: array
                                maxItems: 10
                                items:
                                  type: object
                                  x-kubernetes-preserve-unknown-fields: true
                                  required: [name, image]
                                  x-kubernetes-validations:
                                    - rule: self.name != 'runtime' || has(self.restartPolicy)
                                      message: runtime must be a native sidecar
                                  properties:
                                    name: {type: string, maxLength: 63}
                                    image: {type: string, maxLength: 300}
                                    restartPolicy: {type: string, enum: [Always]}
                              initContainers: *containers
                      roles:
                        type: array
                        minItems: 2
                        maxItems: 2
                        x-kubernetes-list-type: map
                        x-kubernetes-list-map-keys: [name]
                        items:
                          type: object
                          required: [name, podTemplate]
                          properties:
                            name: {type: string, enum: [leader, worker]}
                            podTemplate: *pod
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: podmonitors.monitoring.coreos.com}
spec:
  group: monitoring.coreos.com
  scope: Namespaced
  names: {kind: PodMonitor, plural: podmonitors}
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              required: [selector]
              properties:
                selector: {type: object, x-kubernetes-preserve-unknown-fields: true}
                podMetricsEndpoints:
                  type: array
                  items:
                    type: object
                    properties:
                      port: {type: string}
                      path: {type: string}
                      interval: {type: string}
                      relabelings:
                        type: array
                        items:
                          type: object
                          properties:
                            sourceLabels: {type: array, items: {type: string}}
                            targetLabel: {type: string}
                            replacement: {type: string}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: prometheusrules.monitoring.coreos.com}
spec:
  group: monitoring.coreos.com
  scope: Namespaced
  names: {kind: PrometheusRule, plural: prometheusrules}
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            # promtool judges the rules.
            spec: {type: object, x-kubernetes-preserve-unknown-fields: true}
