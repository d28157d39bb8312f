apiVersion: apps/v1
kind: Deployment
metadata:
  name: stepserve
spec:
  # No `replicas`: the autoscaler owns that number.
  strategy:
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  template:
    spec:
      # More than the pause in preStop plus the drain timeout.
      terminationGracePeriodSeconds: 35
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app.kubernetes.io/name: stepserve }
      containers:
        - name: stepserve
          image: stepserve
          imagePullPolicy: IfNotPresent
          args: [serve, /models]
          env:
            - { name: STEPSERVE_LISTEN, value: "0.0.0.0:8001" }
            - { name: STEPSERVE_METRICS, value: "0.0.0.0:8002" }
            - { name: STEPSERVE_LOG_FORMAT, value: json }
            - { name: STEPSERVE_DRAIN_TIMEOUT, value: 25s }
            - { name: TMPDIR, value: /tmp }
            - { name: HF_HOME, value: /tmp/huggingface }
          ports:
            - { name: grpc, containerPort: 8001 }
            - { name: stepserve-stats, containerPort: 8002 }
          # The server is live before its models load, so a slow load is never cut short.
          startupProbe:
            grpc: { port: 8001, service: liveness }
            periodSeconds: 2
            timeoutSeconds: 3
            failureThreshold: 60
          livenessProbe:
            grpc: { port: 8001, service: liveness }
            timeoutSeconds: 3
          readinessProbe:
            grpc: { port: 8001 }
            periodSeconds: 3
            timeoutSeconds: 3
          lifecycle:
            # Lets the Service stop sending connections here before new sequences are refused.
            preStop:
              sleep: { seconds: 5 }
          # --threads, --memory and --max-queue follow these.
          resources:
            limits: { cpu: "2", memory: 4Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: models, mountPath: /models, readOnly: true }
            # AOTInductor packages are unpacked here.
            - { name: tmp, mountPath: /tmp }
      volumes:
        - name: models
          persistentVolumeClaim: { claimName: models, readOnly: true }
        - name: tmp
          emptyDir: {}
