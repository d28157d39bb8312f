"""A balancer of connections, as a Kubernetes Service is."""

import contextlib
import select
import socket
import socketserver
import threading


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        host, port = self.server.ready[0].split(":")
        with contextlib.suppress(OSError), socket.create_connection((host, int(port))) as replica:
            other = {self.request: replica, replica: self.request}
            for end in other:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            while True:
                for source in select.select(list(other), [], [])[0]:
                    if not (data := source.recv(1 << 16)):
                        return
                    other[source].sendall(data)


class Balancer(socketserver.ThreadingTCPServer):
    """Sends new connections to the first address in `ready`, and leaves open ones where they are."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, ready):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.ready, self.target = ready, f"127.0.0.1:{self.server_address[1]}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01]).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()
