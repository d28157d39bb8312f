# Replicas behind the Service stepserve:8001, scaled by the depth of their queues.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - deployment.yaml
  - services.yaml
  - scaling.yaml
labels:
  - includeSelectors: true
    pairs:
      app.kubernetes.io/name: stepserve
      app.kubernetes.io/component: server
