"""Looks at the server from outside, as a kubelet and an operator would."""

import contextlib
import threading
import time

import grpc
import psutil
from harness import PATIENCE

INTERVAL_SECONDS = 0.1
# grpc.health.v1's messages, which are too small to need stubs.
PROBES = {"readiness": b"", "liveness": b"\x0a\x08liveness"}
SERVING = b"\x08\x01"


class Monitor(threading.Thread):
    """Probes, samples resident memory, and deletes full recordings, for the length of a `with` block."""

    def __init__(self, server, recordings):
        super().__init__()
        self._server, self._recordings, self._done = server, recordings, threading.Event()
        self.probes = self.failed_probes = self.full_recordings = 0
        self.slowest_probe_seconds = 0.0
        self._resident = []

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        self.join()

    def run(self):
        while not self._done.wait(INTERVAL_SECONDS):
            self._probe(PROBES["liveness" if self.probes % 2 else "readiness"])
            with contextlib.suppress(psutil.NoSuchProcess):
                self._resident.append((time.monotonic(), self._server.resident_bytes()))
            # traffic.mcap, traffic.1.mcap, ... The last is being written.
            files = sorted(self._recordings.iterdir(), key=lambda path: (len(path.name), path.name))
            for path in files[:-1]:
                path.unlink()
                self.full_recordings += 1

    def _probe(self, message):
        """On a new connection each time, as a kubelet's are."""
        began = time.monotonic()
        with grpc.insecure_channel(self._server.target, [("grpc.use_local_subchannel_pool", 1)]) as channel:
            try:
                answer = channel.unary_unary("/grpc.health.v1.Health/Check")(message, timeout=PATIENCE)
            except grpc.RpcError:
                answer = None
            self.slowest_probe_seconds = max(self.slowest_probe_seconds, time.monotonic() - began)
        self.probes += 1
        self.failed_probes += answer != SERVING

    def mean_resident_bytes(self, begin, end):
        samples = [size for when, size in self._resident if begin <= when < end]
        return sum(samples) / len(samples)
