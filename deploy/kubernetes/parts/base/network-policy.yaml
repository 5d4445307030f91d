# Nothing between these pods is authenticated, and Dynamo and NIXL pick their own ports.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: trtllm-sidecar
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/part-of: trtllm-sidecar}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/part-of: trtllm-sidecar}
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports:
        - port: 9090
---
# The OpenAI routes. Add a `from` to admit only your gateway.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: trtllm-sidecar-clients
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/part-of: trtllm-sidecar
      app.kubernetes.io/component: frontend
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: 8000
