"""Other people's servers, on loopback, for the length of a `with` block."""

import contextlib
import socket
import subprocess

from harness import wait_until

_reservations = []


def reserve_port():
    """For servers that cannot be told to pick one. While it is bound here, no other process is given it."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    _reservations.append(holder)
    return holder.getsockname()[1]


class Daemon(contextlib.AbstractContextManager):
    def __init__(self, command, log, **options):
        self._log = log
        options = {"env": {}, "cwd": log.parent, **options}
        with log.open("wb") as file:
            self.process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, **options
            )

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def log_tail(self, lines=20):
        return "\n".join(line[:500] for line in self._log.read_text(errors="replace").splitlines()[-lines:])

    def wait_until(self, condition, what):
        """As the harness's, but it gives up as soon as the process has ended."""

        def check():
            assert self.process.poll() is None, f"it exited with {self.process.returncode}"
            return condition()

        try:
            return wait_until(check, what)
        except AssertionError as error:
            raise AssertionError(f"{error}:\n{self.log_tail()}") from None
