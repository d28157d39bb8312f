"""Tests a server on a CUDA host, or on a CPU. `make test-gpu` bundles this, and it needs only PyTorch."""
