# stepserve as a native sidecar (Kubernetes 1.29 or later), reached by the application on 127.0.0.1:8001.
# Supply the two images and the claim. stepserve's image needs the binary on PATH, and the libtorch that
# it was built against at the same path as when it was built.
apiVersion: v1
kind: Pod
metadata:
  name: app-with-stepserve
spec:
  # Longer than --drain-timeout.
  terminationGracePeriodSeconds: 30
  initContainers:
    - name: stepserve
      image: stepserve
      restartPolicy: Always
      command: [stepserve, serve, /models]
      # A grpc probe dials the pod's address, and so cannot reach a server on loopback.
      startupProbe:
        exec: { command: [stepserve, health] }
        periodSeconds: 2
        timeoutSeconds: 5
        failureThreshold: 150
      livenessProbe:
        exec: { command: [stepserve, health, --live] }
        timeoutSeconds: 5
      # --threads, --memory and --max-queue follow these.
      resources:
        limits: { cpu: "2", memory: 2Gi }
      volumeMounts:
        - { name: models, mountPath: /models, readOnly: true }
  containers:
    - name: app
      image: your-application
  volumes:
    - name: models
      persistentVolumeClaim: { claimName: models }
