"""End-to-end tests of language models."""
