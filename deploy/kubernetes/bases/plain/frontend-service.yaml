apiVersion: v1
kind: Service
metadata:
  name: trtllm-frontend
spec:
  selector:
    app.kubernetes.io/part-of: trtllm-sidecar
    app.kubernetes.io/component: frontend
  ports:
    - {name: http, port: 8000}
