"""Durable sequences, against a folder and a real S3 server."""
