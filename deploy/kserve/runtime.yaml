apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: stepserve
spec:
  annotations:
    prometheus.kserve.io/port: "8002"
    prometheus.kserve.io/path: /metrics
  supportedModelFormats:
    - { name: stepserve, version: "1", autoSelect: true, priority: 1 }
  protocolVersions: [v2, grpc-v2]
  containers:
    - name: kserve-container
      image: stepserve
      imagePullPolicy: IfNotPresent
      # KServe puts the model in this folder, and the InferenceService's name in the braces.
      args: [serve, /mnt/models, "--name={{.Name}}"]
      env:
        - { name: STEPSERVE_LISTEN, value: "0.0.0.0:9000" }
        - { name: STEPSERVE_METRICS, value: "0.0.0.0:8002" }
        - { name: STEPSERVE_LOG_FORMAT, value: json }
        - { name: TMPDIR, value: /tmp }
      # KServe routes to the first port, and this name makes that route HTTP/2, which carries both gRPC and REST.
      ports:
        - { name: h2c, containerPort: 9000, protocol: TCP }
      # KServe's default is a TCP connect, which passes before the model has loaded.
      readinessProbe:
        grpc: { port: 9000 }
        periodSeconds: 3
        timeoutSeconds: 3
      livenessProbe:
        grpc: { port: 9000, service: liveness }
        timeoutSeconds: 3
        failureThreshold: 6
      resources:
        requests: { cpu: "2", memory: 4Gi }
        limits: { cpu: "2", memory: 4Gi }
      # No user or group: an oci:// model is readable only if this container has those of the model's own.
      # The pod's apply, or else the image's, 65532:65532.
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: { drop: [ALL] }
      volumeMounts:
        # AOTInductor packages are unpacked here.
        - { name: tmp, mountPath: /tmp }
  volumes:
    - name: tmp
      emptyDir: {}
