"""The manual's way to move a sequence off a replica that is going away, through a Service."""

import re

import tritonclient.grpc as triton
from harness import PATIENCE, ROOT, wait_until
from server.balancer import Balancer
from server.calls import assert_same, f32, fails, infer

from deploy.node import Pod


def test_a_sequence_moves_off_a_draining_replica_which_then_exits(cluster, node):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/kubernetes.md").read_text(), re.DOTALL)
    manual = {}
    exec(code, manual)
    old, new = (Pod(node, pod) for pod in cluster.pods("standalone", count=2))
    add = {"add": f32([[1, 2]])}
    with old.server.running() as leaving, new.server.running(), Balancer([old.address(8001)]) as service:
        address = service.target
        here = manual["connect"](address)
        infer(here, "counter", add, sequence_id=7, sequence_start=True, steps=3)

        service.ready = [new.address(8001)]
        leaving.process.terminate()
        wait_until(lambda: not here.is_server_ready(), "the drain to begin")
        assert not old.server.passes("readinessProbe")
        assert old.server.passes("livenessProbe")
        infer(here, "counter", add, sequence_id=7, expect_position=3)
        with triton.InferenceServerClient(address) as stranger, fails("INVALID_ARGUMENT", 7):
            infer(stranger, "counter", add, sequence_id=7)

        with manual["move"](here, address, "counter", 7) as there:
            assert leaving.process.wait(PATIENCE) == 0
            assert_same(infer(there, "counter", sequence_id=7, expect_position=4)["sum"], f32([[5, 10]]))


def test_a_durable_sequence_needs_no_sticky_routing(cluster, node):
    first, second = (Pod(node, pod) for pod in cluster.pods("durable", count=2))
    add = {"add": f32([[1, 2]])}

    def step(pod, **parameters):
        with triton.InferenceServerClient(pod.address(8001)) as client:
            return infer(client, "counter", add, sequence_id=7, **parameters)["sum"][0, 0]

    with first.server.running() as leaving, second.server.running():
        step(first, sequence_start=True, durable=True, checkpoint=True)
        assert step(second, expect_position=1, checkpoint=True) == 2
        assert step(first, expect_position=2) == 3
        leaving.process.terminate()
        assert leaving.process.wait(PATIENCE) == 0
        assert step(second) == 4
