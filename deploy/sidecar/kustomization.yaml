# stepserve beside your application, which reaches it on 127.0.0.1:8001.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - deployment.yaml
