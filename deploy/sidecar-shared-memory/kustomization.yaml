# The sidecar, with a /dev/shm through which the application can pass it large tensors.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../sidecar
patches:
  - path: deployment.yaml
