"""End-to-end tests of `stepserve serve`, with eager PyTorch as the oracle."""
