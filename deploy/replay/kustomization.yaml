# Runs a file of requests through the models, a shard to a pod, with no server.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - job.yaml
replacements:
  # Keeps the number of shards equal to `completions`.
  - source: { kind: Job, fieldPath: spec.completions }
    targets:
      - select: { kind: Job }
        fieldPaths: ["spec.template.spec.containers.[name=stepserve].env.[name=SHARDS].value"]
