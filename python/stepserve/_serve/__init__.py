"""Runs a server for one Python program."""

from .api import LocalClient, serve

__all__ = ["LocalClient", "serve"]
