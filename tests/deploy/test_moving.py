"""The manual's way to move a sequence off a replica that is going away, through a Service."""

import contextlib
import re
import select
import socket
import socketserver
import threading

import tritonclient.grpc as triton
from harness import PATIENCE, ROOT, wait_until
from server.calls import assert_same, f32, fails, infer

from deploy.node import POD_IP, Pod


class Relay(socketserver.BaseRequestHandler):
    def handle(self):
        endpoint = (POD_IP, self.server.ready.ports[8001])
        with contextlib.suppress(OSError), socket.create_connection(endpoint) as replica:
            other = {self.request: replica, replica: self.request}
            while True:
                for source in select.select(list(other), [], [])[0]:
                    if not (data := source.recv(1 << 16)):
                        return
                    other[source].sendall(data)


@contextlib.contextmanager
def service(ready):
    """As kube-proxy does, it sends new connections to the pod that is `ready`, and leaves old ones be."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as proxy:
        proxy.daemon_threads, proxy.ready = True, ready
        threading.Thread(target=proxy.serve_forever, args=[0.01]).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()


def test_a_sequence_moves_off_a_draining_replica_which_then_exits(cluster, node):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/kubernetes.md").read_text(), re.DOTALL)
    manual = {}
    exec(code, manual)
    old, new = (Pod(node, pod) for pod in cluster.pods("standalone", count=2))
    add = {"add": f32([[1, 2]])}
    with old.server.running() as leaving, new.server.running(), service(old) as proxy:
        address = f"127.0.0.1:{proxy.server_address[1]}"
        here = manual["connect"](address)
        infer(here, "counter", add, sequence_id=7, sequence_start=True, steps=3)

        proxy.ready = new
        leaving.process.terminate()
        wait_until(lambda: not here.is_server_ready(), "the drain to begin")
        assert not old.server.passes("readinessProbe")
        assert old.server.passes("livenessProbe")
        infer(here, "counter", add, sequence_id=7, expect_position=3)
        with triton.InferenceServerClient(address) as stranger, fails("INVALID_ARGUMENT", 7):
            infer(stranger, "counter", add, sequence_id=7)

        with manual["move"](here, address, "counter", 7) as there:
            assert leaving.process.wait(PATIENCE) == 0
            assert_same(infer(there, "counter", sequence_id=7, expect_position=4)["sum"], f32([[5, 10]]))
