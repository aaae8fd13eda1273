apiVersion: v1
kind: Service
metadata:
  name: denoised
spec:
  selector: {app: denoised}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
    - {name: http, port: 8080, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: denoised
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: denoised}
