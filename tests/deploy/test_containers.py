"""The binary, started as each manifest starts it."""

import psutil
import pytest
import torch
import tritonclient.grpc as triton
from harness import PATIENCE
from server.calls import assert_close, fails, infer, normal
from server.compilable import Gru

from deploy.node import PROBES, Pod


def connect(cluster, name, pod, authority):
    """A client that goes where the manifests send it."""
    if pod.app:
        return triton.InferenceServerClient(pod.app.env["STEPSERVE_TARGET"])
    ports = {port["name"]: port["containerPort"] for port in pod.server.spec["ports"]}
    if name == "kserve":
        return triton.InferenceServerClient(pod.address(ports["h2c"]))
    (target,) = {port["targetPort"] for s in cluster.get(name, "services") for port in s["spec"]["ports"]}
    if name != "tls":
        return triton.InferenceServerClient(pod.address(ports[target]))
    identity = authority.issue_cert("client")
    pems = authority.cert_pem, identity.private_key_pem, identity.cert_chain_pems[0]
    return triton.InferenceServerClient(
        pod.address(ports[target]),
        creds=triton.grpc.ssl_channel_credentials(*(pem.bytes() for pem in pems)),
        channel_args=[("grpc.ssl_target_name_override", "stepserve")],
    )


@pytest.mark.parametrize("name", ["sidecar", "sidecar-socket", "standalone", "tls", "kserve"])
def test_a_container_passes_its_probes_serves_and_stops(cluster, node, authority, name):
    pod = Pod(node, cluster.pods(name)[0])
    x = normal(0, 2, 8)
    expected, _ = Gru().requires_grad_(False)(torch.from_numpy(x), torch.zeros(2, 16))
    with pod.server.running() as server:
        assert 0 not in psutil.Process(server.process.pid).uids()
        with connect(cluster, name, pod, authority) as client:
            assert_close(infer(client, "gru", {"x": x})["y"], expected.numpy())
        # Anywhere else, a read-only root would have stopped the package from unpacking.
        assert list(pod.server.mounts["/tmp"].rglob("*.so"))
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0
    assert not any(pod.server.passes(probe) for probe in PROBES if probe in pod.server.spec)


def test_a_sidecar_is_closed_to_the_rest_of_the_cluster(cluster, node):
    pod = Pod(node, cluster.pods("sidecar")[0])
    with (
        pod.server.running(),
        triton.InferenceServerClient(pod.address(8001)) as client,
        fails("UNAVAILABLE"),
    ):
        client.is_server_live()


def test_a_killed_sidecar_comes_back_on_the_socket_that_it_left(cluster, node):
    pod = Pod(node, cluster.pods("sidecar-socket")[0])
    with pod.server.running():
        pass
    assert (pod.app.mounts["/run/stepserve"] / "grpc.sock").is_socket()
    with pod.server.running():
        assert "counter" in pod.app.execute("stepserve", "status").stdout


def test_the_tls_overlay_gives_nothing_to_a_client_in_plain_text(cluster, node):
    pod = Pod(node, cluster.pods("tls")[0])
    client = triton.InferenceServerClient(pod.address(8001))
    with pod.server.running(), client, fails("UNAUTHENTICATED"):
        client.get_model_metadata("gru")


def test_the_gpu_overlay_stops_rather_than_serve_on_a_cpu(cluster, node):
    with Pod(node, cluster.pods("gpu")[0]).server.start() as server:
        assert server.process.wait(PATIENCE) == 2
        assert "cannot use cuda:0" in server.log_tail()
