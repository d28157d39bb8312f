"""The binary, started as each manifest starts it."""

import os

import numpy as np
import psutil
import pytest
import torch
import tritonclient.grpc as triton
import tritonclient.http as rest
from harness import PATIENCE
from server.calls import assert_close, assert_same, f32, fails, infer, normal
from server.compilable import Gru
from server.regions import Region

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


def test_an_application_passes_tensors_to_its_sidecar_through_shared_memory(cluster, node):
    found = cluster.pods("sidecar-shared-memory")[0]
    pod = Pod(node, found)
    assert pod.server.mounts["/dev/shm"] == pod.app.mounts["/dev/shm"]
    (mount,) = pod.app.spec["volumeMounts"]
    (volume,) = (volume for volume in found["spec"]["volumes"] if volume["name"] == mount["name"])
    assert volume["emptyDir"]["medium"] == "Memory"
    assert not any("runAsUser" in each.spec["securityContext"] for each in (pod.server, pod.app))
    with (
        pod.server.running() as server,
        triton.InferenceServerClient(pod.app.env["STEPSERVE_TARGET"]) as client,
    ):
        region = Region(client, 16)
        os.chown(region.path, psutil.Process(server.process.pid).uids().real, -1)
        with region:
            client.infer(
                "counter", [region.input("add", f32([[1, 2]]))], outputs=[region.output("sum", 8, 8)]
            )
            assert_same(region.read(np.float32, [2], 8), f32([1, 2]))
        if os.geteuid() == 0:
            assert_regions_of_another_user_are_explained(client)


def assert_regions_of_another_user_are_explained(client):
    region = Region(client, 16)
    with fails("INVALID_ARGUMENT", "same user"):
        client.register_system_shared_memory(region.name, region.key, 16)
    region.path.chmod(0o644)
    with region:
        add = region.input("add", f32([[1, 2]]))
        assert_same(client.infer("counter", [add]).as_numpy("sum"), f32([[1, 2]]))
        with fails("INVALID_ARGUMENT", "`sum`", "only read"):
            client.infer("counter", [add], outputs=[region.output("sum", 8, 8)])


def test_kserves_port_answers_http_probes_and_rest(cluster, node):
    pod = Pod(node, cluster.pods("kserve")[0])
    (port,) = pod.server.spec["ports"]
    x = rest.InferInput("x", [2, 8], "FP32").set_data_from_numpy(normal(0, 2, 8))
    with pod.server.running(), rest.InferenceServerClient(pod.address(port["containerPort"])) as client:
        assert client.is_server_live() and client.is_server_ready()
        assert client.infer("gru", [x]).as_numpy("y").shape[0] == 2
        with pytest.raises(rest.InferenceServerException, match="--allow-origin"):
            client.infer("gru", [x], headers={"Origin": "https://example.com"})


def test_the_tls_overlay_gives_nothing_to_a_client_in_plain_text(cluster, node):
    pod = Pod(node, cluster.pods("tls")[0])
    client = triton.InferenceServerClient(pod.address(8001))
    with pod.server.running(), client, fails("UNAUTHENTICATED"):
        client.get_model_metadata("gru")


def test_the_gpu_overlay_stops_rather_than_serve_on_a_cpu(cluster, node):
    with Pod(node, cluster.pods("gpu")[0]).server.start() as server:
        assert server.process.wait(PATIENCE) == 2
        assert "cannot use cuda:0" in server.log_tail()
