apiVersion: apps/v1
kind: Deployment
metadata:
  name: app
spec:
  selector:
    matchLabels: { app.kubernetes.io/name: app }
  template:
    metadata:
      labels: { app.kubernetes.io/name: app }
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: { type: RuntimeDefault }
      initContainers:
        - name: stepserve
          image: stepserve
          imagePullPolicy: IfNotPresent
          # Makes it a sidecar: ready before the application starts, and stopped after it.
          restartPolicy: Always
          args: [serve, /models]
          env:
            - { name: STEPSERVE_LISTEN, value: "127.0.0.1:8001" }
            # For the probes.
            - { name: STEPSERVE_TARGET, value: "127.0.0.1:8001" }
            - { name: STEPSERVE_METRICS, value: "0.0.0.0:8002" }
            - { name: STEPSERVE_LOG_FORMAT, value: json }
            # By the time of SIGTERM, its only client has gone.
            - { name: STEPSERVE_DRAIN_TIMEOUT, value: 1s }
            - { name: TMPDIR, value: /tmp }
            - { name: HF_HOME, value: /tmp/huggingface }
          ports:
            - { name: stepserve-stats, containerPort: 8002 }
          # A grpc probe dials the pod's address, so it cannot reach loopback or a socket.
          # The pod is unready until this one passes, after a restart too. It allows ten minutes to load.
          startupProbe:
            exec: { command: [stepserve, health] }
            periodSeconds: 3
            timeoutSeconds: 10
            failureThreshold: 200
          livenessProbe:
            exec: { command: [stepserve, health, --live] }
            periodSeconds: 30
            timeoutSeconds: 10
          # --threads, --memory and --max-queue follow these.
          resources:
            limits: { cpu: "2", memory: 2Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: models, mountPath: /models, readOnly: true }
            # AOTInductor packages are unpacked here.
            - { name: stepserve-tmp, mountPath: /tmp }
      containers:
        - name: app
          image: your-application
          env:
            - { name: STEPSERVE_TARGET, value: "127.0.0.1:8001" }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
      volumes:
        - name: models
          persistentVolumeClaim: { claimName: models, readOnly: true }
        - name: stepserve-tmp
          emptyDir: {}
