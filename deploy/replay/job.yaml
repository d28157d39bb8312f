apiVersion: batch/v1
kind: Job
metadata:
  name: stepserve-replay
  labels: &labels
    app.kubernetes.io/name: stepserve
    app.kubernetes.io/component: replay
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  backoffLimitPerIndex: 3
  # Two pods must never write one shard's file at once.
  podReplacementPolicy: Failed
  podFailurePolicy:
    rules:
      # An evicted pod's successor resumes its shard, and uses up no retry.
      - action: Ignore
        onPodConditions: [{ type: DisruptionTarget, status: "True" }]
      # Bad input, which no retry would mend. Exit code 1 is retried, since SIGTERM gives it too.
      - action: FailJob
        onExitCodes: { containerName: stepserve, operator: In, values: [2] }
  template:
    metadata:
      labels: *labels
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: stepserve
          image: stepserve
          imagePullPolicy: IfNotPresent
          args:
            - replay
            - /replay/requests.jsonl
            - --model=/models
            - --speed=max
            - --shard=$(JOB_COMPLETION_INDEX)/$(SHARDS)
            - --output=/replay/results-$(JOB_COMPLETION_INDEX).jsonl
            - --resume
            - --json
          env:
            - { name: SHARDS, value: "4" }
            - { name: TMPDIR, value: /tmp }
            - { name: HF_HOME, value: /tmp/huggingface }
          resources:
            limits: { cpu: "2", memory: 4Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: models, mountPath: /models, readOnly: true }
            - { name: replay, mountPath: /replay }
            # AOTInductor packages are unpacked here.
            - { name: tmp, mountPath: /tmp }
      volumes:
        - name: models
          persistentVolumeClaim: { claimName: models, readOnly: true }
        - name: replay
          persistentVolumeClaim: { claimName: replay }
        - name: tmp
          emptyDir: {}
