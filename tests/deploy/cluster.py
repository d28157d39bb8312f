"""A real control plane with no nodes: pods are validated, admitted and created, but never run."""

import contextlib
import json
import secrets
import ssl
import subprocess
import urllib.request

import trustme
import yaml
from harness import PATIENCE, ROOT

from deploy.daemons import Daemon, reserve_port

DEPLOY = ROOT / "deploy"
KUSTOMIZATIONS = sorted(path.parent.name for path in DEPLOY.glob("*/kustomization.yaml"))

_CONTROLLERS = "deployment,replicaset,job,serviceaccount,disruption,horizontalpodautoscaling"
_GROUPS = {
    "jobs": "apis/batch/v1",
    "poddisruptionbudgets": "apis/policy/v1",
    "horizontalpodautoscalers": "apis/autoscaling/v2",
}


class Cluster(contextlib.ExitStack):
    def __init__(self, programs, folder):
        super().__init__()
        self._programs, self._folder = programs, folder
        self._applied = set()
        self.kubeconfig = folder / "kubeconfig"

    def start(self):
        clients, peers = (f"http://127.0.0.1:{reserve_port()}" for _ in range(2))
        self._start(
            "etcd",
            *(f"--listen-client-urls={clients}", f"--advertise-client-urls={clients}"),
            *(f"--listen-peer-urls={peers}", f"--initial-advertise-peer-urls={peers}"),
            f"--initial-cluster=default={peers}",
        )
        port = reserve_port()
        self._write_credentials(port)
        api = self._start(
            "kube-apiserver",
            f"--etcd-servers={clients}",
            *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", f"--secure-port={port}"),
            *("--endpoint-reconciler-type=none", "--service-cluster-ip-range=10.0.0.0/24"),
            *("--tls-cert-file=identity.pem", "--tls-private-key-file=identity.pem"),
            *("--token-auth-file=tokens.csv", "--anonymous-auth=false"),
            *("--service-account-key-file=identity.pem", "--service-account-signing-key-file=identity.pem"),
            "--service-account-issuer=tests",
        )

        def ready():
            with contextlib.suppress(OSError):
                return self._read("readyz")

        api.wait_until(ready, "the API server")
        self._controllers = self._start(
            "kube-controller-manager",
            *(f"--kubeconfig={self.kubeconfig}", f"--controllers={_CONTROLLERS}"),
            *("--secure-port=0", "--leader-elect=false", "--horizontal-pod-autoscaler-sync-period=1s"),
        )

    def _start(self, name, *args):
        return self.enter_context(Daemon([self._programs / name, *args], self._folder / f"{name}.log"))

    def _write_credentials(self, port):
        authority, token = trustme.CA(), secrets.token_hex()
        identity = authority.issue_cert("127.0.0.1")
        identity.private_key_and_cert_chain_pem.write_to_path(self._folder / "identity.pem")
        authority.cert_pem.write_to_path(self._folder / "ca.pem")
        (self._folder / "tokens.csv").write_text(f"{token},tests,tests,system:masters\n")
        self._url = f"https://127.0.0.1:{port}"
        trust = ssl.create_default_context(cafile=self._folder / "ca.pem")
        self._https = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=trust)
        )
        self._https.addheaders = [("Authorization", f"Bearer {token}")]
        server = {"server": self._url, "certificate-authority": "ca.pem"}
        config = {
            "clusters": [{"name": "tests", "cluster": server}],
            "users": [{"name": "tests", "user": {"token": token}}],
            "contexts": [{"name": "tests", "context": {"cluster": "tests", "user": "tests"}}],
            "current-context": "tests",
        }
        self.kubeconfig.write_text(yaml.safe_dump(config))

    def try_kubectl(self, *args, input=None):
        return subprocess.run(
            [self._programs / "kubectl", "--warnings-as-errors", *args],
            env={"KUBECONFIG": self.kubeconfig, "HOME": self._folder},
            input=json.dumps(input),
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )

    def kubectl(self, *args, input=None):
        done = self.try_kubectl(*args, input=input)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def _read(self, path):
        """Without kubectl, which takes too long to start for polling."""
        with self._https.open(f"{self._url}/{path}", timeout=PATIENCE) as response:
            return response.read()

    def get(self, namespace, kind):
        return json.loads(self._read(f"{_GROUPS.get(kind, 'api/v1')}/namespaces/{namespace}/{kind}"))["items"]

    def wait_for(self, namespace, kind, until=bool):
        def look():
            found = self.get(namespace, kind)
            return until(found) and found

        return self._controllers.wait_until(look, f"{kind} in {namespace}")

    def add_namespace(self, name):
        """Pods that fall short of `restricted` are refused, and templates of such pods draw a warning."""
        labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
        namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}}
        self.kubectl("apply", "--server-side", "--validate=false", "-f", "-", input=namespace)
        self.wait_for(name, "serviceaccounts")

    def add_pod(self, namespace, name, spec):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}
        return self.try_kubectl("create", "-n", namespace, "-f", "-", input=pod)

    def apply(self, name):
        """Applies `deploy/NAME`, once, in a namespace of the same name."""
        if name in self._applied:
            return
        self.add_namespace(name)
        if name == "kserve":
            runtime = yaml.safe_load(self.kubectl("kustomize", DEPLOY / name))
            done = self.add_pod(name, "predictor", _predictor(runtime, "gru"))
            assert done.returncode == 0, done.stderr
        else:
            self.kubectl("apply", "-n", name, "--validate=strict", "-k", DEPLOY / name)
        self._applied.add(name)

    def pods(self, name, count=1):
        """The pods that the controllers make of `deploy/NAME`."""
        self.apply(name)
        return self.wait_for(name, "pods", until=lambda pods: len(pods) >= count)


def _predictor(runtime, name):
    """KServe is not installed, so this makes the pod that it would for an InferenceService of this name."""
    spec = json.loads(json.dumps(runtime["spec"]).replace("{{.Name}}", name))
    (container,) = spec["containers"]
    assert container["name"] == "kserve-container"
    container["volumeMounts"].append({"name": "model", "mountPath": "/mnt/models", "readOnly": True})
    model = {"name": "model", "persistentVolumeClaim": {"claimName": "one-model"}}
    return {
        "containers": [container],
        "volumes": [*spec["volumes"], model],
        "automountServiceAccountToken": False,
    }
