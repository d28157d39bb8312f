# The sidecar on a Unix socket, which only containers that mount its volume can reach.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../sidecar
patches:
  - path: deployment.yaml
