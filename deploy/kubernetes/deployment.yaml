apiVersion: apps/v1
kind: Deployment
metadata:
  name: denoised
spec:
  # KEDA sets the number of replicas.
  selector:
    matchLabels: {app: denoised}
  strategy:
    # A new replica is warm before an old one stops, so a rollout needs one spare GPU.
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata:
      labels: {app: denoised}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8080"
    spec:
      # The pause before SIGTERM, grace_seconds, and a margin.
      terminationGracePeriodSeconds: 75
      # They would set DENOISED_* variables of their own.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
      containers:
        - name: denoised
          image: denoised
          args: [--config, /etc/denoised/denoised.toml]
          envFrom:
            - secretRef: {name: denoised}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: http, containerPort: 8080}
          resources:
            requests: {cpu: "2", memory: 24Gi}
            limits: {memory: 24Gi, nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          # Half an hour to download and warm up.
          startupProbe:
            grpc: {port: 50051}
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            grpc: {port: 50051}
            periodSeconds: 5
            timeoutSeconds: 3
          # Five minutes, so that the server first has its chance to restart an executor.
          livenessProbe:
            grpc: {port: 50051}
            periodSeconds: 15
            timeoutSeconds: 5
            failureThreshold: 20
          lifecycle:
            # Lets the Service stop sending calls here first.
            preStop:
              exec: {command: [sleep, "5"]}
          volumeMounts:
            - {name: settings, mountPath: /etc/denoised}
            - {name: data, mountPath: /data}
      volumes:
        - name: settings
          configMap: {name: denoised}
        - name: data # downloaded weights and compiled code
          emptyDir: {}
