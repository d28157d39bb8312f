"""The step workload's requests that perf_analyzer cannot send: checks, rollouts and idle sequences."""

import queue
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import tritonclient.grpc as grpcclient

from benchlib import BenchError, gru
from benchlib.server import Server

Floats = npt.NDArray[np.float32]

_PATIENCE_SECONDS = 120
# Above every id that perf_analyzer uses.
_FIRST_ID = 1 << 40
_FIRST_IDLE_ID = 2 << 40
# Few enough that no server finds its queue full.
_OPENED_AT_ONCE = 100


def check_sequences(server: Server) -> None:
    """Client-driven sequences, one alone and then a batch, must give eager PyTorch's results."""
    reference = gru.reference()
    for rows in (1, gru.BATCH):
        for step, (x, expected) in enumerate(zip(reference["x"], reference["driven"], strict=True)):
            flags = {"sequence_start": step == 0, "sequence_end": step == len(reference["x"]) - 1}
            options = [{"sequence_id": _FIRST_ID + row, **flags} for row in range(rows)]
            _expect(server, "a sequence", _at_once(server, x[:rows], options), expected[:rows])


def check_rollouts(server: Server) -> None:
    reference = gru.reference()
    _expect(server, "a rollout", _roll_out(server, gru.BATCH, len(reference["x"])), reference["rolled"])


def rollout_seconds(server: Server, rollouts: int, steps: int) -> float:
    """From sending the first of these separate requests to the last answer."""
    start = time.perf_counter()
    _roll_out(server, rollouts, steps)
    return time.perf_counter() - start


def sequence_seconds(server: Server, steps: int) -> float:
    """For one client-driven sequence, a request a step."""
    inputs = _inputs(gru.reference()["x"][0, 0])
    start = time.perf_counter()
    for step in range(steps):
        flags = {"sequence_start": step == 0, "sequence_end": step == steps - 1}
        server.client.infer(server.model, inputs, sequence_id=_FIRST_ID, **flags)
    return time.perf_counter() - start


def open_sequences(server: Server, count: int) -> None:
    """Starts `count` sequences, steps each once, and leaves them open."""
    x = gru.reference()["x"][0, 0]
    for first in range(0, count, _OPENED_AT_ONCE):
        numbers = range(first, min(first + _OPENED_AT_ONCE, count))
        options = [{"sequence_id": _FIRST_IDLE_ID + number, "sequence_start": True} for number in numbers]
        _at_once(server, [x] * len(options), options)


def check_still_open(server: Server) -> None:
    """The oldest idle sequence would be the first to expire, and stepping an expired one is an error."""
    _at_once(server, gru.reference()["x"][0, :1], [{"sequence_id": _FIRST_IDLE_ID}])


def _roll_out(server: Server, rollouts: int, steps: int) -> Floats:
    options = [{"parameters": {"steps": steps, "every": steps}}] * rollouts
    return _at_once(server, gru.reference()["x"][0, :rollouts], options)


def _inputs(x: Floats) -> list[grpcclient.InferInput]:
    return [grpcclient.InferInput("x", [1, x.size], "FP32").set_data_from_numpy(x[None])]


def _at_once(server: Server, rows: Sequence[Floats] | Floats, options: Sequence[dict[str, Any]]) -> Floats:
    """Sends each row as a request of its own, and returns their `y` in the same order."""
    answers: queue.SimpleQueue[tuple[Any, Exception | None]] = queue.SimpleQueue()

    def receive(result: Any, error: Exception | None) -> None:
        answers.put((result, error))

    for index, (x, option) in enumerate(zip(rows, options, strict=True)):
        server.client.async_infer(
            server.model,
            _inputs(x),
            receive,
            request_id=str(index),
            client_timeout=_PATIENCE_SECONDS,
            **option,
        )
    y = np.empty_like(rows)
    for _ in options:
        result, error = answers.get()
        if error is not None:
            raise server.child.failure(f"failed a request: {error}")
        y[int(result.get_response().id)] = result.as_numpy("y").ravel()
    return y


def _expect(server: Server, what: str, found: Floats, expected: Floats) -> None:
    if not np.allclose(found, expected, rtol=1e-4, atol=1e-5):
        worst = np.abs(found - expected).max()
        raise BenchError(f"{what} on {server.child.name} differs from eager PyTorch by up to {worst:g}")
