version: v2
modules:
  - path: proto
lint:
  use:
    - STANDARD
  # The Open Inference Protocol's names are fixed by its existing clients.
  ignore:
    - proto/inference
