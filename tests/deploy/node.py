"""Stands in for the kubelet: runs the binary with a container's own arguments, environment and probes.

Only three things are rewritten: the wildcard host, to the pod's address on loopback; ports; and mount paths.
"""

import contextlib
import os
import re
import shutil
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc
from harness import BINARY, PATIENCE

from deploy.daemons import Daemon, reserve_port

# Not 127.0.0.1, so that a server on loopback alone is as far from a grpc probe as it is in a pod.
POD_IP = "127.0.0.2"
PROBES = ("startupProbe", "readinessProbe", "livenessProbe")

_NOBODY = 65534
_USER = {"user": _NOBODY, "group": _NOBODY, "extra_groups": []} if os.geteuid() == 0 else {}

# What every container is given when its namespace has the Service `stepserve`.
_SERVICE_LINKS = {
    "STEPSERVE_SERVICE_HOST": "127.0.0.1",
    "STEPSERVE_SERVICE_PORT": "8001",
    "STEPSERVE_SERVICE_PORT_GRPC": "8001",
    "STEPSERVE_PORT": "tcp://127.0.0.1:8001",
    "STEPSERVE_PORT_8001_TCP": "tcp://127.0.0.1:8001",
    "STEPSERVE_PORT_8001_TCP_ADDR": "127.0.0.1",
    "STEPSERVE_PORT_8001_TCP_PORT": "8001",
    "STEPSERVE_PORT_8001_TCP_PROTO": "tcp",
}


def containers(pod):
    return [*pod["spec"].get("initContainers", []), *pod["spec"]["containers"]]


def _open_to_all(path):
    return all(part.stat().st_mode & 0o001 for part in path.resolve().parents)


class Node(contextlib.ExitStack):
    """Holds the image and the volumes, where a user other than root can reach them."""

    def __init__(self):
        super().__init__()
        parent = None if _open_to_all(Path(tempfile.gettempdir(), "any")) else "/tmp"
        self._root = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="stepserve-", dir=parent)))
        self._root.chmod(0o755)
        self.volumes = {}
        self.image = self.folder(0o755)
        linked = re.findall(r"(\S+) => (/.*) \(", subprocess.check_output(["ldd", BINARY], text=True))
        files = {name: Path(path) for name, path in linked if not path.startswith(("/lib", "/usr/lib"))}
        files["stepserve"] = BINARY
        if _USER and not all(map(_open_to_all, files.values())):
            # All of them, since they find each other by relative paths.
            for name, path in files.items():
                try:
                    os.link(path.resolve(), self.image / name)
                except OSError:
                    shutil.copy(path, self.image / name)
        else:
            (self.image / "stepserve").symlink_to(BINARY)

    def folder(self, mode):
        folder = Path(tempfile.mkdtemp(dir=self._root))
        folder.chmod(mode)
        return folder

    def provide(self, name, source, writable=False):
        """Makes a copy of `source` the claim or secret of this name."""
        volume = self.volumes[name] = shutil.copytree(source, self.folder(0o755), dirs_exist_ok=True)
        for path in volume.rglob("*"):
            path.chmod(0o555 if path.is_dir() else 0o444)
        (volume / "lost+found").mkdir(mode=0)
        volume.chmod(0o777 if writable else 0o555)
        return volume


class Pod:
    """`server` is stepserve's container, and `app` the one beside it, if any."""

    def __init__(self, node, pod):
        self.node, self.metadata = node, pod["metadata"]
        self.ports = defaultdict(reserve_port)
        self.volumes = {volume["name"]: self._volume(volume) for volume in pod["spec"]["volumes"]}
        self.server, self.app, *_ = [*(Container(self, spec) for spec in containers(pod)), None]

    def _volume(self, volume):
        if "emptyDir" in volume:
            return self.node.folder(0o777)
        if "secret" in volume:
            return self.node.volumes[volume["secret"]["secretName"]]
        return self.node.volumes[volume["persistentVolumeClaim"]["claimName"]]

    def address(self, port):
        """Where the rest of the cluster reaches this port."""
        return f"{POD_IP}:{self.ports[port]}"


class Container:
    def __init__(self, pod, spec):
        self.spec, self._pod = spec, pod
        self.mounts = {
            mount["mountPath"]: pod.volumes[mount["name"]] for mount in spec.get("volumeMounts", [])
        }
        image = str(pod.node.image)
        self.env = {"PATH": image, "LD_LIBRARY_PATH": image, "CUDA_VISIBLE_DEVICES": "", **_SERVICE_LINKS}
        for variable in spec.get("env", []):
            self.env[variable["name"]] = self._value(variable)

    def _value(self, variable):
        if "value" in variable:
            return self._rewrite(variable["value"])
        field = variable["valueFrom"]["fieldRef"]["fieldPath"]
        kind, key = re.fullmatch(r"metadata\.(\w+)\['(.*)'\]", field).groups()
        return self._pod.metadata[kind][key]

    def _rewrite(self, text):
        def address(match):
            return f"{match[1].replace('0.0.0.0', POD_IP)}:{self._pod.ports[int(match[2])]}"

        def path(match):
            mount = next((mount for mount in self.mounts if Path(match[0]).is_relative_to(mount)), None)
            assert mount, f"{match[0]} is on no volume"
            return str(self.mounts[mount] / Path(match[0]).relative_to(mount))

        text = re.sub(r"\$\((\w+)\)", lambda match: self.env[match[1]], text)
        text = re.sub(r"(0\.0\.0\.0|127\.0\.0\.1):(\d+)", address, text)
        return re.sub(r"(?:^|(?<=[=:]))/.*", path, text)

    def _command(self, words):
        # An address left to its default could not be rewritten, and might be another server's.
        needed = {"serve": ["STEPSERVE_LISTEN", "STEPSERVE_METRICS"], "replay": []}
        for name in needed.get(words[1], ["STEPSERVE_TARGET"]):
            assert self.env[name].startswith(("127.0.0.", "unix:"))
        return [self._rewrite(word) for word in words]

    def start(self):
        command = self._command([*self.spec.get("command", ["stepserve"]), *self.spec["args"]])
        return Daemon(command, self._pod.node.folder(0o700) / "log", env=self.env, cwd="/", **_USER)

    @contextlib.contextmanager
    def running(self):
        """Enters once the pod would count as ready."""
        with self.start() as daemon:
            for probe in PROBES:
                if probe in self.spec:
                    daemon.wait_until(lambda probe=probe: self.passes(probe), f"the {probe} to pass")
            yield daemon

    def execute(self, *words):
        """As `kubectl exec` does."""
        options = {"capture_output": True, "text": True, "timeout": PATIENCE, **_USER}
        return subprocess.run(self._command(words), env=self.env, cwd="/", **options)

    def passes(self, name):
        probe = self.spec[name]
        if "exec" in probe:
            return self.execute(*probe["exec"]["command"]).returncode == 0
        request = health_pb2.HealthCheckRequest(service=probe["grpc"]["service"])
        own_connection = [("grpc.use_local_subchannel_pool", 1)]
        with grpc.insecure_channel(self._pod.address(probe["grpc"]["port"]), own_connection) as channel:
            try:
                response = health_pb2_grpc.HealthStub(channel).Check(request, PATIENCE)
            except grpc.RpcError:
                return False
        return response.status == response.SERVING
