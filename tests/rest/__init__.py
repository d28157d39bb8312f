"""The protocol over HTTP: what is its alone, and the adapter that runs gRPC's tests over it."""
