apiVersion: apps/v1
kind: Deployment
metadata:
  name: app
spec:
  template:
    spec:
      # Both containers run as the pod's user. Clients make their regions with mode 600.
      initContainers:
        - name: stepserve
          env:
            - { name: STEPSERVE_SHARED_MEMORY, value: "true" }
          volumeMounts:
            - { name: shared-memory, mountPath: /dev/shm }
      containers:
        - name: app
          volumeMounts:
            - { name: shared-memory, mountPath: /dev/shm }
      volumes:
        # Each page counts against the memory limit of the container that first writes it.
        - name: shared-memory
          emptyDir: { medium: Memory, sizeLimit: 256Mi }
