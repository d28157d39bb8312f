apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: stepserve
spec:
  maxUnavailable: 1
  # A replica whose model does not load must not hold up a node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: { app.kubernetes.io/name: stepserve }
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: stepserve
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: stepserve }
  minReplicas: 2
  maxReplicas: 10
  metrics:
    # Supplied by the rule in ../monitoring/adapter.yaml.
    - type: Pods
      pods:
        metric: { name: stepserve_load }
        target: { type: AverageValue, averageValue: 750m }
  behavior:
    # Slowly, since each replica that goes makes its clients move their sequences.
    scaleDown:
      stabilizationWindowSeconds: 600
      policies:
        - { type: Pods, value: 1, periodSeconds: 120 }
