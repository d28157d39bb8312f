# The standalone replicas with mutual TLS. The Secret stepserve-tls holds tls.crt, tls.key and ca.crt.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../standalone
patches:
  - path: deployment.yaml
  # No longer plain HTTP/2, and a proxy must pass it through untouched.
  - target: { kind: Service }
    patch: '[{ "op": "remove", "path": "/spec/ports/0/appProtocol" }]'
