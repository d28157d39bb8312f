# The standalone replicas with one store for their durable sequences: the ReadWriteMany claim stepserve-state.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../standalone
patches:
  - path: deployment.yaml
