"""One control plane, and one node with the claims and the secret that the manifests ask for."""

import pytest
import trustme
from server.artifacts import package
from server.compilable import Gru
from server.folders import write_model
from server.programs import Counter
from tools import ENVIRONMENTS, tools

from deploy.cluster import Cluster
from deploy.node import Node


@pytest.fixture(scope="package")
def cluster(tmp_path_factory):
    with Cluster(tools(*ENVIRONMENTS["kubernetes"]), tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.start()
        yield cluster


@pytest.fixture(scope="package")
def authority():
    return trustme.CA()


@pytest.fixture(scope="package")
def node(tmp_path_factory, authority):
    models, secret = tmp_path_factory.mktemp("models"), tmp_path_factory.mktemp("secret")
    write_model(models / "gru", Gru(), package=package(Gru()), max_batch=4)
    write_model(models / "counter", Counter(), max_batch=4)
    identity = authority.issue_cert("stepserve")
    identity.cert_chain_pems[0].write_to_path(secret / "tls.crt")
    identity.private_key_pem.write_to_path(secret / "tls.key")
    authority.cert_pem.write_to_path(secret / "ca.crt")
    with Node() as node:
        node.provide("models", models)
        node.provide("one-model", models / "gru")
        node.provide("stepserve-tls", secret)
        node.provide("stepserve-state", tmp_path_factory.mktemp("state"), writable=True)
        yield node
