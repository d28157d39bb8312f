"""Clients that alternate between two replicas, which are killed at random while the store comes and goes."""

import collections
import contextlib
import random
import resource
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil
from harness import PATIENCE, wait_until
from server.wire import Wire, request
from torch import nn

OUTPUTS = ["next[::4099]"]
# They may follow a fault, and each tells the client to ask where it stands.
FAIR = {"UNAVAILABLE", "FAILED_PRECONDITION", "ABORTED", "CANCELLED"}


class Smoke(nn.Module):
    """A MiB of state that remembers every step's noise. No element's arithmetic depends on the batch."""

    tensors = """
        input = [
            { name = "field", dtype = "float32", shape = [262144], feed = "next", init = "zeros" },
            { name = "kick", dtype = "float32", shape = [262144], fill = "uniform" },
        ]
        output = [{ name = "next", dtype = "float32", shape = [262144] }]
    """

    def forward(self, field, kick):
        return field.roll(1, 1) + kick


class Replica:
    def __init__(self, store, model):
        self._store, self._model = store, model
        self._start()

    def _start(self):
        # Checkpoints follow each other at once, so that most kills come during one.
        flags = ["--checkpoint-every", "5ms", "--threads", 1, "--memory", "24MiB"]
        self.server = self._store.serve(self._model, args=flags).__enter__()
        self.wire = Wire(self.server)

    def restart(self):
        self.server.assert_sound()
        self.server.process.kill()
        self.server.stop()
        self._start()

    @contextlib.contextmanager
    def full_disk(self):
        """No file that it writes can reach the size of a snapshot."""
        process, unlimited = psutil.Process(self.server.pid), resource.RLIM_INFINITY
        process.rlimit(psutil.RLIMIT_FSIZE, (1 << 19, unlimited))
        yield
        process.rlimit(psutil.RLIMIT_FSIZE, (unlimited, unlimited))


class Client:
    """Every answer must be that of an undisturbed run, at the position that follows the client's last."""

    def __init__(self, id, replicas, counts):
        self._id, self._replicas, self._counts, self._rng = id, replicas, counts, random.Random(id)
        self._replica, self._position, self.confirmed = replicas[0], 0, 0
        self.seen = {}
        self._call(sequence_start=True, seed=id, steps=0, checkpoint=True)

    def _call(self, outputs=OUTPUTS, **parameters):
        return self._replica.wire.infer(request("smoke", None, outputs, sequence_id=self._id, **parameters))

    def run(self, stop):
        is_lost = just_read = False
        while not stop.is_set():
            if not just_read and self._rng.random() < 0.1:
                self._replica = self._rng.choice(self._replicas)
            try:
                if is_lost:
                    self.read_position()
                else:
                    # Half of the clients state their position only when they must.
                    self._step(states_position=just_read or self._id % 2 == 0)
                is_lost, just_read = False, is_lost
            except grpc.RpcError as error:
                assert error.code().name in FAIR, f"sequence {self._id}: {error.details()}"
                self._counts[error.code().name] += 1
                is_lost, just_read = True, False
                time.sleep(0.02)

    def read_position(self):
        self._position = self._call([], steps=0).parameters["position"]
        assert self._position >= self.confirmed, (
            f"sequence {self._id} has lost the checkpoint at {self.confirmed}"
        )
        return self._position

    def _step(self, states_position):
        steps, checkpoint = self._rng.randint(1, 3), self._rng.random() < 0.2
        stated = {"expect_position": self._position} if states_position else {}
        answer = self._call(steps=steps, every=steps, checkpoint=checkpoint, **stated)
        self._position += steps
        assert answer.parameters["position"] == self._position, f"sequence {self._id} was moved in silence"
        values = answer[OUTPUTS[0]].tobytes()
        assert self.seen.setdefault(self._position, values) == values
        self.confirmed = max(self.confirmed, self._position) if checkpoint else self.confirmed
        self._counts["checkpoints" if checkpoint else "answers"] += 1

    def verify(self):
        self._replica = self._replicas[0]
        assert self.read_position() >= self.confirmed > 0
        steps = max(self.seen)
        whole = self._replica.wire.begin(
            request("smoke", None, OUTPUTS, steps=steps, seed=self._id), 10 * PATIENCE
        )
        values = whole.result().raw_output_contents[0]
        size = len(values) // steps
        for position, seen in self.seen.items():
            assert seen == values[(position - 1) * size : position * size], (
                f"sequence {self._id} at {position}"
            )


def run(store, model, faults, seed=0, clients=4):
    """Goes through so many `faults`, and returns the counts of what happened."""
    rng, counts, stop = random.Random(seed), collections.Counter(), threading.Event()
    replicas = [Replica(store, model) for _ in range(2)]
    try:
        everyone = [Client(id, replicas, counts) for id in range(1, clients + 1)]
        with ThreadPoolExecutor(clients) as pool:
            running = [pool.submit(client.run, stop) for client in everyone]

            def wait_for_progress():
                before = [client.confirmed for client in everyone]

                def has_moved():
                    [ended.result() for ended in running if ended.done()]
                    return all(client.confirmed > old for client, old in zip(everyone, before, strict=True))

                wait_until(has_moved, "each client to confirm a checkpoint")

            try:
                for number in range(faults):
                    wait_for_progress()
                    fault = ["kill", "store", "kill", "disk", "kill"][number % 5]
                    counts[fault] += 1
                    _inject(fault, rng.choice(replicas), store, rng.uniform(0, 0.5))
                wait_for_progress()
            finally:
                stop.set()
        [ended.result() for ended in running]
        for client in everyone:
            client.verify()
    finally:
        for replica in replicas:
            replica.server.stop()
    return counts


def _inject(fault, replica, store, seconds):
    if fault == "kill":
        time.sleep(seconds / 10)
        replica.restart()
    elif fault == "store":
        store.stop()
        time.sleep(seconds)
        store.start()
    else:
        with replica.full_disk():
            time.sleep(seconds)
