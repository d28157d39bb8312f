"""Two replicas behind a balancer of connections are replaced in turn, and stock clients lose nothing."""

import collections
import contextlib
import itertools
import json
import re
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tritonclient.grpc as triton
from harness import PATIENCE, ROOT, Server, wait_until
from server.balancer import Balancer
from server.calls import Sequence, f32, infer
from text.calls import GREEDY, complete

import stepserve
from clients.programs import build_go, copy_examples

(RETRY_POLICY,) = re.findall(r"```json\n(.*?)```", (ROOT / "docs/kubernetes.md").read_text(), re.DOTALL)
OPTIONS = [
    ("grpc.service_config", json.dumps(json.loads(RETRY_POLICY))),
    ("grpc.use_local_subchannel_pool", 1),
]
ONE = {"add": f32([[1, 1]])}


def rollout(client, round):
    assert infer(client, "counter", ONE, steps=20)["sum"][0, -1, 0] == 20


def sequence(client, round):
    steps = Sequence(client, "counter", f"python {round}")
    assert [steps(ONE, sequence_end=step == 4)["sum"][0, 0] for step in range(5)] == [1, 2, 3, 4, 5]


def text(client, round):
    assert complete(client, "random", "a", {**GREEDY, "max_tokens": 4})["num_output_tokens"] == 4


class Load:
    """Each kind of client runs in a loop on a channel of its own, and counts its rounds."""

    def __init__(self, target, go_client, threads):
        self.rounds, self.moves, self._stop = collections.Counter(), 0, threading.Event()
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        self._go = subprocess.Popen([go_client, target, RETRY_POLICY], text=True, **pipes)
        self._clients = [threads.submit(self._repeat, target, call) for call in (rollout, sequence, text)]
        self._clients += [threads.submit(self._follow_go), threads.submit(self._long_sequence, target)]

    def _repeat(self, target, call):
        with triton.InferenceServerClient(target, channel_args=OPTIONS) as client:
            for round in itertools.takewhile(lambda _: not self._stop.wait(0.001), itertools.count()):
                call(client, round)
                self.rounds[f"python {call.__name__}"] += 1

    def _long_sequence(self, target):
        """It outlives every replica, by the manual's recipe."""
        (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/kubernetes.md").read_text(), re.DOTALL)
        exec(code, manual := {})
        client = manual["connect"](target)
        for position in itertools.takewhile(lambda _: not self._stop.wait(0.001), itertools.count(1)):
            answer = infer(client, "counter", ONE, sequence_id="long", sequence_start=position == 1)
            assert answer["sum"][0, 0] == position
            if not client.is_server_ready():
                client = manual["move"](client, target, "counter", "long")
                self.moves += 1
            self.rounds["long sequence"] += 1
        client.close()

    def _follow_go(self):
        for line in self._go.stdout:
            self.rounds[f"go {line.strip()}"] += 1
        assert self._go.wait() == 0, self._go.stderr.read()

    def wait_for_rounds(self, count):
        """Raises the error of any client that has failed."""
        before = self.rounds.copy()

        def has_advanced():
            for client in self._clients:
                assert not client.done(), client.result()
            rounds = self.rounds.copy()
            return len(rounds) == 7 and all(rounds[kind] >= before[kind] + count for kind in rounds)

        wait_until(has_advanced, f"{count} rounds of every client")

    def close(self):
        self._stop.set()
        self._go.stdin.close()
        for client in self._clients:
            client.result(PATIENCE)


def test_replacing_both_replicas_fails_no_call_and_loses_no_sequence(folder, tmp_path):
    examples = copy_examples(tmp_path)
    shutil.copy(Path(__file__).with_name("steady_load.go"), examples / "go/main.go")
    go_client = build_go(examples)
    with contextlib.ExitStack() as replicas, contextlib.ExitStack() as stack:

        def start_replica():
            args = ["--device", "cpu", "--threads", "1", "--memory", "64MiB", "--drain-timeout", "1h"]
            return replicas.enter_context(Server(folder / "counter", folder / "random", args=args))

        old = [start_replica(), start_replica()]
        service = stack.enter_context(Balancer([replica.target for replica in old]))
        threads = stack.enter_context(ThreadPoolExecutor(8))
        load = stack.enter_context(contextlib.closing(Load(service.target, go_client, threads)))
        for replica in old:
            new = start_replica()
            load.wait_for_rounds(10)
            assert replica.metric("stepserve_requests_total", model="random") >= 10
            # This keeps the drain going until every other client has gone on elsewhere.
            with stepserve.Client(replica.target) as direct, direct.sequence("counter") as slow:
                slow.step(ONE)
                service.ready = [*service.ready[1:], new.target]
                replica.terminate()
                replica.wait_for_log("draining")
                load.wait_for_rounds(10)
                assert slow.step(ONE)["sum"][0, 0] == 2
            assert replica.wait_for_exit() == 0
            assert "lost" not in replica.log_text
        load.wait_for_rounds(10)
        assert load.moves == 2
