"""The stages of `stepserve.export`; `api` runs them in order."""
