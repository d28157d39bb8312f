# A KServe runtime for InferenceServices whose model format is `stepserve`.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - runtime.yaml
