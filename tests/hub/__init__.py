"""End-to-end tests of models from the Hugging Face Hub, against a mock of it."""
