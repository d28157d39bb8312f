"""Served rollouts against the loops that one would write by hand. They fail only if the results differ."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from . import programs
from .fields import Field, Frames, Stencil
from .host import Host, Server, Skipped
from .programs import MAX_BATCH, Forecaster

Model = Forecaster | Field
State = tuple[Tensor, ...]

HEADING = "steps a second in a rollout on one thread, as medians of 3 interleaved rounds"


def benchmark(host: Host) -> str:
    return "\n".join([HEADING, *_races(host, programs.scripted(host), Forecaster(), (1, MAX_BATCH), 2000)])


def benchmark_aoti(host: Host) -> str:
    return "\n".join([HEADING, *_races(host, programs.compiled(host), Forecaster(), (1, MAX_BATCH), 2000)])


def benchmark_large(host: Host) -> str:
    if host.device.type == "cpu":
        raise Skipped("these rows are sized for a GPU")
    races = (
        _races(host, programs.scripted(host, kind), kind(), (1, 16), 1000)
        for kind in (Field, Stencil, Frames)
    )
    return "\n".join([HEADING, *(line for lines in races for line in lines)])


def _races(host: Host, folder: Path, model: Model, batches: tuple[int, ...], steps: int) -> list[str]:
    lines = []
    with host.serve(folder) as server:
        for rows in batches:
            rates = _race(host, server, model.to(host.device), rows, steps)
            served = rates.pop("served")
            others = (f"{name} {rate:7,.0f} (ratio {served / rate:.2f})" for name, rate in rates.items())
            lines.append(
                f"{type(model).__name__}, batch {rows:2}: served {served:7,.0f}, {', '.join(others)}"
            )
        return lines + [
            f"uncaptured: {record.get('cause')}" for record in server.logged("running uncaptured")
        ]


def _race(host: Host, server: Server, model: Model, rows: int, steps: int) -> dict[str, float]:
    start = model.start(rows, host.device)

    def serve(steps: int) -> Tensor:
        return server.infer({model.SENT: start[0]}, "--steps", steps, "--every", steps)["value"][:, -1]

    loops: dict[str, Callable[[int], Tensor]] = {"eager loop": partial(_eager_loop, model, start)}
    if host.device.type == "cuda":
        loops["hand-captured graph"] = captured = CapturedLoop(model, start)
        if isinstance(model, Forecaster):
            torch.testing.assert_close(captured(20), _eager_loop(model, start, 20))
    for loop in loops.values():
        # Convolutions on a GPU round their inputs to ten bits.
        torch.testing.assert_close(serve(20), loop(20), rtol=2e-3, atol=2e-3)
    seconds = defaultdict(list)
    for _ in range(4):
        # The server's own clock, from arrival to answer: starting the client would swamp the rest.
        before = server.metric("request_duration_seconds_sum")
        serve(steps)
        seconds["served"].append(server.metric("request_duration_seconds_sum") - before)
        for name, loop in loops.items():
            before = time.perf_counter()
            loop(steps)
            seconds[name].append(time.perf_counter() - before)
    # The first round warms each up.
    return {name: steps / statistics.median(rounds[1:]) for name, rounds in seconds.items()}


@torch.inference_mode()
def _eager_loop(model: Model, state: State, steps: int) -> Tensor:
    for _ in range(steps):
        state = model.advance(*state)
    return model.value(*state).cpu()


class CapturedLoop:
    """A loop over a step captured by hand as a CUDA graph, which updates its own inputs."""

    @torch.inference_mode()
    def __init__(self, model: Model, start: State) -> None:
        self._model, self._start, self._state = model, start, [tensor.clone() for tensor in start]
        self._graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        torch.cuda.synchronize()
        # Libraries set themselves up on a stream's first use, which a capture does not allow.
        with torch.cuda.stream(stream):
            model.advance(*self._state)
        with torch.cuda.graph(self._graph, stream=stream):
            torch._foreach_copy_(self._state, model.advance(*self._state))

    @torch.inference_mode()
    def __call__(self, steps: int) -> Tensor:
        torch._foreach_copy_(self._state, self._start)
        for _ in range(steps):
            self._graph.replay()
        return self._model.value(*self._state).cpu()
