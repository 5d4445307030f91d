# Nothing between these pods is authenticated, and Dynamo, NIXL and MPI pick their own ports.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: trtllm-sidecar
spec:
  podSelector:
    matchExpressions:
      - {key: trtllm-sidecar/part, operator: Exists}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchExpressions:
              - {key: trtllm-sidecar/part, operator: Exists}
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      # The metrics of a sidecar, a frontend and the planner.
      ports:
        - port: 9090
        - port: 8000
        - port: 9085
---
# The OpenAI routes. Add a `from` to admit only your gateway.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: trtllm-sidecar-clients
spec:
  podSelector:
    matchLabels: {trtllm-sidecar/part: frontend}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: 8000
