"""What a real API server and its controllers make of each kustomization."""

import copy
import json
import os

import pytest

from deploy.cluster import DEPLOY, KUSTOMIZATIONS
from deploy.node import containers

WORKLOADS = [name for name in KUSTOMIZATIONS if name != "monitoring"]


@pytest.mark.parametrize("name", WORKLOADS)
def test_pods_are_admitted_as_restricted_and_have_a_read_only_root(cluster, name):
    for container in containers(cluster.pods(name)[0]):
        assert container["securityContext"]["readOnlyRootFilesystem"]


def test_a_pod_that_may_gain_privileges_is_refused(cluster):
    spec = copy.deepcopy(cluster.pods("sidecar")[0]["spec"])
    del spec["initContainers"][0]["securityContext"]["allowPrivilegeEscalation"]
    done = cluster.add_pod("sidecar", "lax", spec)
    assert done.returncode != 0
    assert "Forbidden" in done.stderr and 'violates PodSecurity "restricted' in done.stderr


def test_a_misspelt_field_is_refused(cluster):
    spec = cluster.pods("sidecar")[0]["spec"]
    done = cluster.add_pod("sidecar", "misspelt", {**spec, "volume": []})
    assert done.returncode != 0
    assert 'unknown field "spec.volume"' in done.stderr


@pytest.mark.parametrize("name", ["standalone", "gpu", "tls"])
def test_autoscaler_budget_and_services_all_find_the_replicas(cluster, name):
    # Only the autoscaler asks for a second one.
    pods = cluster.pods(name, count=2)
    cluster.wait_for(
        name, "poddisruptionbudgets", until=lambda found: found[0]["status"]["expectedPods"] == 2
    )
    services = cluster.get(name, "services")
    assert [service["metadata"]["name"] for service in services] == ["stepserve", "stepserve-replicas"]
    for service in services:
        assert service["spec"]["selector"].items() <= pods[0]["metadata"]["labels"].items()


def test_services_leave_out_the_pods_of_a_replay(cluster):
    cluster.apply("standalone")
    labels = cluster.pods("replay")[0]["metadata"]["labels"]
    for service in cluster.get("standalone", "services"):
        assert not service["spec"]["selector"].items() <= labels.items()


@pytest.mark.parametrize("name", ["sidecar", "standalone"])
def test_a_drain_ends_before_the_pod_is_killed(cluster, name):
    pod = cluster.pods(name)[0]
    server = containers(pod)[0]
    pause = server["lifecycle"]["preStop"]["sleep"]["seconds"] if "lifecycle" in server else 0
    (drain,) = (item["value"] for item in server["env"] if item["name"] == "STEPSERVE_DRAIN_TIMEOUT")
    assert pause + int(drain.removesuffix("s")) < pod["spec"]["terminationGracePeriodSeconds"]


def test_the_dashboard_reaches_its_config_map_whole(cluster):
    cluster.apply("monitoring")
    (found,) = cluster.get("monitoring", "configmaps")
    assert found["metadata"]["labels"] == {"grafana_dashboard": "1"}
    assert found["data"] == {"dashboard.json": (DEPLOY / "monitoring/dashboard.json").read_text()}


@pytest.mark.parametrize("name", WORKLOADS)
def test_an_overlay_can_name_the_image(cluster, name, tmp_path):
    overlay = {
        "resources": [os.path.relpath(DEPLOY / name, tmp_path)],
        "images": [{"name": "stepserve", "newName": "example.com/stepserve", "newTag": "1"}],
    }
    (tmp_path / "kustomization.yaml").write_text(json.dumps(overlay))
    assert "image: example.com/stepserve:1\n" in cluster.kubectl("kustomize", tmp_path)
