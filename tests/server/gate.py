"""Holds the worker inside a step for as long as a test likes, so that no test races against a clock."""

import contextlib
import itertools

import torch
from harness import wait_until
from torch import nn

from server.artifacts import ops_library
from server.calls import i64
from server.folders import write_model
from server.wire import request


class Gated(nn.Module):
    tensors = """
        input = [{ name = "ticket", dtype = "int64", shape = [], range = [0, 1000000], per_step = true }]
        output = [{ name = "passed", dtype = "int64", shape = [] }]
    """

    def __init__(self, folder):
        super().__init__()
        self.folder = str(folder)

    def forward(self, ticket):
        return torch.tensor([torch.ops.testing.pass_gate(self.folder, int(row)) for row in ticket])


class Gate:
    """Each row of the model `gate` notes its ticket in a journal, then waits while that ticket is held."""

    def __init__(self, folder):
        self.folder = folder
        self._tickets = itertools.count(2)  # Warm-up may use 0 and 1.
        (folder / "journal").touch()

    def write_model(self, folder, module=None, **settings):
        library = str(ops_library())
        return write_model(folder, module or Gated(self.folder), ops=[library], **settings)

    def ticket(self):
        return next(self._tickets)

    def request(self, ticket, **parameters):
        return request("gate", {"ticket": i64([ticket])}, **parameters)

    def journal(self):
        return [int(line) for line in (self.folder / "journal").read_text().split()]

    def wait_for(self, ticket):
        wait_until(lambda: ticket in self.journal(), f"the step with ticket {ticket} to begin")

    def begins(self, ticket, call):
        """False if the call ends before its step begins."""
        wait_until(lambda: ticket in self.journal() or call.done(), f"the call with ticket {ticket} to begin")
        return ticket in self.journal()

    @contextlib.contextmanager
    def held(self, ticket):
        (self.folder / str(ticket)).touch()
        try:
            yield
        finally:
            (self.folder / str(ticket)).unlink()

    @contextlib.contextmanager
    def warming_up(self, begin_load):
        """Holds a load in its warm-up until the block ends. `begin_load` returns the load as a future."""
        warm_ups = len(self.journal())
        with self.held(0):
            load = begin_load()
            wait_until(lambda: len(self.journal()) > warm_ups, "the warm-up")
            yield
        load.result()

    @contextlib.contextmanager
    def worker_busy(self, wire):
        """Nothing else runs until the block ends."""
        ticket = self.ticket()
        with self.held(ticket):
            call = wire.begin(self.request(ticket))
            self.wait_for(ticket)
            yield
        call.result()

    def together(self, server, wire, messages):
        """Begins unary calls that all wait, in this order, before any of them can run."""
        calls = []
        with self.worker_busy(wire):
            for message in messages:
                calls.append(enqueue(server, wire, message))
        return calls


def enqueue(server, wire, message):
    """Begins a unary call while the worker is busy, and returns once the server has accepted it."""

    def waiting():
        return server.metric("stepserve_requests_waiting", model=message.model_name)

    before = waiting()
    call = wire.begin(message)
    wait_until(lambda: waiting() > before or call.done(), "the request to count as waiting")
    return call
