"""`stepserve check`, and the controls that give memory back."""
