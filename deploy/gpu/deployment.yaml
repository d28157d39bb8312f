apiVersion: apps/v1
kind: Deployment
metadata:
  name: stepserve
spec:
  # An update must not wait for a spare GPU.
  strategy:
    rollingUpdate: { maxSurge: 0, maxUnavailable: 1 }
  template:
    spec:
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
      containers:
        - name: stepserve
          env:
            # Not `auto`, which would serve on the CPU if the GPU were missing.
            - { name: STEPSERVE_DEVICE, value: cuda }
            - { name: CUDA_CACHE_PATH, value: /tmp/cuda }
          resources:
            limits: { nvidia.com/gpu: "1", cpu: "4", memory: 16Gi }
