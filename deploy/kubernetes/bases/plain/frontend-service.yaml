apiVersion: v1
kind: Service
metadata:
  name: trtllm-frontend
spec:
  # The Deployment's labels, which pods of release 3f0667a have too.
  selector:
    app.kubernetes.io/part-of: trtllm-sidecar
    app.kubernetes.io/component: frontend
  ports:
    - {name: http, port: 8000}
