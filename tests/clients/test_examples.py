"""The examples in each language, built from proto/ in a copy and run against the server."""

import os
import sys
from pathlib import Path

import pytest
from harness import ROOT, Server
from server.gauges import wait_for_sequences

from clients.programs import (
    EXAMPLES,
    attempt,
    build_go,
    copy_examples,
    installed,
    jar,
    output,
    path_with,
    program,
)

# Each average is half of the last one plus half of the reading.
AVERAGES = """\
unary: 4.00 8.00
rollout step 0: 4.00 8.00
rollout step 1: 6.00 12.00
rollout step 2: 7.00 14.00
sequence position 1: 4.00 8.00
sequence position 2: 2.00 6.00
sequence position 3: 2.50 0.00
"""

JARS = [
    *(f"grpc-{part}" for part in ("api", "context", "core", "netty", "protobuf", "protobuf-lite", "stub")),
    *(f"netty-{part}" for part in ("buffer", "codec", "codec-http", "codec-http2", "common", "handler")),
    *(f"netty-{part}" for part in ("handler-proxy", "resolver", "transport", "transport-native-unix-common")),
    *("geronimo-annotation-1.3-spec", "guava", "perfmark-api", "protobuf"),
]


def python_numpy(examples):
    return ["env", f"PYTHONPATH={ROOT / 'python'}", sys.executable, examples / "python/numpy_client.py"]


def python_stubs(examples):
    output(examples / "python/generate.sh", env={"PATH": path_with(Path(sys.executable).parent)})
    return [sys.executable, examples / "python/stub_client.py"]


def go(examples):
    return [build_go(examples)]


def node(examples):
    (examples / "node/node_modules").symlink_to(installed("node_packages") / "node_modules")
    return [program("node"), examples / "node/client.js"]


def java(examples):
    """With Debian's protoc and jars, in place of those that pom.xml names."""
    built, proto = examples / "java/target", examples.parent.parent / "proto"
    built.mkdir()
    plugin = f"--plugin=protoc-gen-grpc-java={program('grpc_java_plugin')}"
    outputs = [f"--java_out={built}", f"--grpc-java_out={built}"]
    output(program("protoc"), plugin, *outputs, "-I", proto, *proto.rglob("*.proto"))
    classes = os.pathsep.join(map(str, [built, *map(jar, JARS)]))
    sources = (examples / "java").rglob("*.java")
    quickly = "-XX:TieredStopAtLevel=1"
    output(program("javac"), f"-J{quickly}", "--release", 11, "-cp", classes, "-d", built, *sources)
    return [program("java"), quickly, "-cp", classes, "example.Client"]


@pytest.fixture(scope="module", params=[python_numpy, python_stubs, go, node, java])
def command(request, tmp_path_factory):
    return request.param(copy_examples(tmp_path_factory.mktemp("checkout")))


@pytest.fixture(scope="module")
def server_without_the_model(folder):
    with Server(folder / "counter", args=["--device", "cpu"]) as server:
        yield server


def test_example_prints_the_models_results_and_ends_its_sequence(command, server, story):
    assert output(*command, server.target) == f"{AVERAGES}text: {story}\n"
    wait_for_sequences(server, "smooth", 0)


def test_example_fails_with_the_servers_reason(command, server_without_the_model):
    done = attempt(*command, server_without_the_model.target)
    assert (done.returncode, done.stdout) == (1, "")
    assert "unknown model `smooth`" in done.stderr


def test_lock_file_names_no_registry():
    assert '"resolved"' not in (EXAMPLES / "node/package-lock.json").read_text()
