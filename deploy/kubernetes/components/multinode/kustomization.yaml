# Spreads each aggregated or decode engine over several nodes.
# It needs the operator 1.7.0, with Grove or LeaderWorkerSet.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
components:
  - ../multi-gpu
patches:
  - patch: |
      apiVersion: nvidia.com/v1beta1
      kind: DynamoGraphDeployment
      metadata:
        name: trtllm
        labels: {trtllm-sidecar/multinode: "true"}
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: trtllm-worker}
      spec:
        template:
          metadata:
            annotations: {trtllm-sidecar/nodes: "2", trtllm-sidecar/follower: "false"}
          spec:
            initContainers:
              - name: runtime
                env:
                  - {name: DYN_SIDECAR_KV_EVENTS_LOCAL_ONLY, value: "true"}
                  - name: DYN_SIDECAR_RELAY_ONLY
                    valueFrom:
                      fieldRef:
                        fieldPath: metadata.annotations['trtllm-sidecar/follower']
            containers:
              - name: main
                env:
                  - {name: SSH_KEYS, value: /ssh-keys}
                  - {name: SSH_PORT, value: "2222"}
                volumeMounts:
                  - {name: ssh-keys, mountPath: /ssh-keys, readOnly: true}
            volumes:
              # The operator makes this secret.
              - name: ssh-keys
                secret: {secretName: mpi-run-ssh-secret}
