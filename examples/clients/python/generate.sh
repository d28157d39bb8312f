#!/bin/sh
# Writes the stubs for stub_client.py. Needs `pip install grpcio-tools`.
set -eu
cd "$(dirname "$0")"
protoc() { python -m grpc_tools.protoc --python_out=. --grpc_python_out=. "$@"; }

protoc -I ../../../proto inference/inference.proto inference/model_config.proto
# From its own folder: as `stepserve.v1`, the stubs would be hidden by the `stepserve` package.
protoc -I ../../../proto/stepserve/v1 generation.proto
