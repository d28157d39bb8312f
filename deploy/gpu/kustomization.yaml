# The standalone replicas with an NVIDIA GPU each.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../standalone
images:
  - { name: stepserve, newTag: cuda }
patches:
  - path: deployment.yaml
