"""`serve --record` and `replay`, end to end."""
