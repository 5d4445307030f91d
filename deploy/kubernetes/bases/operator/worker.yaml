# The operator ends an old worker as soon as a new pod is ready. By then the frontends must have
# loaded the new version, and with prefill and decode both legs must be there. So a worker is listed
# in discovery when its container `main` is ready, and its pod becomes ready only later.
# A deleted pod is also unready at once, while its container stays ready as long as the drain needs.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    metadata:
      labels:
        nvidia.com/dynamo-discovery-backend: kubernetes
        nvidia.com/dynamo-discovery-enabled: "true"
      annotations:
        # The operator goes by these, not by the Deployment's strategy.
        nvidia.com/deployment-rolling-update-max-surge: "1"
        nvidia.com/deployment-rolling-update-max-unavailable: "0"
    spec:
      initContainers:
        - name: runtime
          readinessProbe:
            httpGet: {path: "/ready?after=20"}
      containers:
        - name: main
          readinessProbe:
            httpGet: {path: /ready, port: 9091}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 3
