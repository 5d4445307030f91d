# Spreads each engine over all the GPUs of its pod: as many as its nvidia.com/gpu limit.
# mpirun starts the ranks, since an engine that spawns them itself has failed in pods.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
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
                  - name: DYN_TRTLLM_GPUS_PER_NODE
                    valueFrom:
                      fieldRef:
                        fieldPath: metadata.annotations['trtllm-sidecar/gpus']
                  - name: DYN_SIDECAR_ENGINE_NODES
                    valueFrom:
                      fieldRef:
                        fieldPath: metadata.annotations['trtllm-sidecar/nodes']
            containers:
              - name: main
                command: [bash, /scripts/mpi-launch.sh]
                env:
                  - name: GPUS
                    valueFrom:
                      fieldRef:
                        fieldPath: metadata.annotations['trtllm-sidecar/gpus']
                  - name: NODES
                    valueFrom:
                      fieldRef:
                        fieldPath: metadata.annotations['trtllm-sidecar/nodes']
                  - {name: TLLM_WORKER_USE_SINGLE_PROCESS, $patch: delete}
                volumeMounts:
                  - {name: scripts, mountPath: /scripts, readOnly: true}
            volumes:
              - name: scripts
                configMap: {name: trtllm-scripts}
