apiVersion: apps/v1
kind: Deployment
metadata:
  name: stepserve
spec:
  template:
    spec:
      securityContext:
        # Lets the server's user write to the volume, without a walk over every snapshot at each start.
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
      containers:
        - name: stepserve
          # For S3, patch this to s3://BUCKET/PREFIX, add the AWS_ variables, and remove the volume.
          env:
            - { name: STEPSERVE_STATE_DIR, value: /state }
          volumeMounts:
            - { name: state, mountPath: /state }
      volumes:
        - name: state
          persistentVolumeClaim: { claimName: stepserve-state }
