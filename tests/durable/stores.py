"""The two kinds of store, each of which can be stopped and brought back."""

import contextlib
import ctypes
import hashlib
import signal
import urllib.request

from deploy.daemons import Daemon, reserve_port
from harness import Server
from tools import ENVIRONMENTS, tools

# AT_FDCWD and RENAME_EXCHANGE.
_HERE, _EXCHANGE = -100, 2
_HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Folder:
    def __init__(self, root):
        self.path, self.env = root / "state", {}
        self.place = str(self.path)

    def serve(self, *models, args=()):
        flags = ["--device", "cpu", "--state-dir", self.place, *args]
        return Server(*models, args=flags, env=self.env)

    def stop(self):
        """As a volume that has been unmounted: an empty folder is left in its place."""
        self.path.with_name("away").mkdir(exist_ok=True)
        self._swap()

    def start(self):
        self._swap()

    def _swap(self):
        names = [bytes(path) for path in (self.path, self.path.with_name("away"))]
        assert ctypes.CDLL(None).renameat2(_HERE, names[0], _HERE, names[1], _EXCHANGE) == 0

    def close(self):
        pass

    def folder_of(self, model, id):
        """By the formula of docs/durable.md."""
        key = "\0".join([model, "integer" if isinstance(id, int) else "string", str(id)])
        return self.path / "sequences" / hashlib.sha256(key.encode()).hexdigest()[:32]

    def entries(self, model, id):
        return sorted(self.folder_of(model, id).glob("*.safetensors"))


class S3(Folder):
    """MinIO on loopback."""

    def __init__(self, root):
        self._root, self._address = root, f"127.0.0.1:{reserve_port()}"
        self.path, self.place = root / "data/bucket/some/prefix", "s3://bucket/some/prefix"
        self.env = {
            "AWS_ENDPOINT_URL": f"http://{self._address}",
            "AWS_ACCESS_KEY_ID": "stepserve",
            "AWS_SECRET_ACCESS_KEY": "for-tests-only",
            "AWS_REGION": "us-east-1",
        }
        (root / "data/bucket").mkdir(parents=True)
        self.start()

    def start(self):
        env = {
            "MINIO_ROOT_USER": self.env["AWS_ACCESS_KEY_ID"],
            "MINIO_ROOT_PASSWORD": self.env["AWS_SECRET_ACCESS_KEY"],
            "MINIO_BROWSER": "off",
            "MINIO_UPDATE": "off",
            "HOME": str(self._root),
        }
        command = [tools(*ENVIRONMENTS["s3"]) / "minio", "server", "data", "--address", self._address]
        self.daemon = Daemon(command, self._root / "minio.log", env=env)
        self.daemon.wait_until(self._is_ready, "MinIO to be ready")

    def stop(self):
        self.daemon.__exit__()

    close = stop

    @contextlib.contextmanager
    def frozen(self):
        """Calls to the store hang meanwhile, and then succeed."""
        self.daemon.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.daemon.process.send_signal(signal.SIGCONT)

    def _is_ready(self):
        try:
            with _HTTP.open(f"http://{self._address}/minio/health/cluster", timeout=5):
                return True
        except OSError:
            return False
