"""The soak: `python tests/soak/main.py`. docs/limits.md describes it."""
