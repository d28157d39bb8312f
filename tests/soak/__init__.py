"""The soak: `python tests/soak/main.py`. docs/testing.md describes it."""
