"""Runs a test over gRPC and again over HTTP.

Mark a test or a file with `both_transports`. While it runs over HTTP, `Server.client()`, `Wire` and
`channel()` make each call in its REST form. `grpc_only` takes one test or parameter out again.
"""

import grpc
import pytest
from harness import Server
from rest.channel import Channel
from rest.client import Client

both_transports = pytest.mark.both_transports
grpc_only = pytest.mark.grpc_only


def over_http():
    return Server.client_class is Client


def channel(target, credentials=None, options=()):
    """A connection of its own. `credentials` come from `Authority.trust`, and `options` are gRPC's."""
    if over_http():
        return Channel(target, credentials)
    options = [("grpc.use_local_subchannel_pool", 1), *options]
    if credentials:
        return grpc.secure_channel(target, credentials, options)
    return grpc.insecure_channel(target, options)
