"""The archive, the test bundle and the other ways to install."""
