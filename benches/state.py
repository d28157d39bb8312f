"""Ensembles, branches and durable sequences, each against doing without.

A run with no options rewrites its table in docs/performance.md. Exits with 1 if a must-reach figure is
missed, and with 2 if it could not measure.
"""

import contextlib
import queue
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tritonclient.grpc as grpcclient
from benchlib import WORK, BenchError
from benchlib.command_line import Parser, run_main
from benchlib.report import Row, Samples, at_least, at_most, comparison, conclude, hardware, in_turn
from benchlib.server import Server, stepserve
from torch import Tensor, nn

import stepserve as library

MIB = 1 << 20
MEMBERS, SUMMARY = 64, ["next:mean", "next:q0.9"]
# A sequence of 4 KiB costs the budget 4,864 bytes, and state may fill three quarters of that.
MANY, RESIDENT, WINDOW, SMALL_BYTES = 100_000, 1000, 256, 4096
SMALL_BUDGET = RESIDENT * 4864 * 4 // 3


class Field(nn.Module):
    def forward(self, field: Tensor, noise: Tensor) -> Tensor:
        return torch.lerp(field, noise, 0.1)


@contextlib.contextmanager
def serve(row_bytes: int, *flags: object, max_batch: int = 32) -> Iterator[Server]:
    WORK.mkdir(parents=True, exist_ok=True)
    # Beside the build, since the temporary folder may be in memory.
    with tempfile.TemporaryDirectory(dir=WORK) as folder:
        model = library.export(
            Field(),
            (torch.zeros(1, row_bytes // 4), torch.zeros(1, row_bytes // 4)),
            Path(folder, "field"),
            feed={"field": "next"},
            inputs={"field": library.Input(init="zeros"), "noise": library.Input(fill="normal")},
            output_names=["next"],
            format="torchscript",
            max_batch=max_batch,
        )
        with stepserve(model, "field", "--state-dir", Path(folder, "state"), *flags) as server:
            yield server


def ensemble(rounds: int) -> list[Row]:
    samples, sizes, steps = Samples(), {}, 6
    with serve(MIB) as server, library.Client(server.target) as client:

        def stream(outputs: list[str]) -> Iterator[library.Result]:
            for step in client.stream("field", steps=steps, members=MEMBERS, seed=1, outputs=outputs):
                sizes[outputs[0]] = sum(value.nbytes for value in step.values())
                yield step

        ways: dict[str, Callable[[], Any]] = {
            "served": lambda: [list(step.values()) for step in stream(SUMMARY)],
            "numpy": lambda: [
                [step["next"].mean(1), np.quantile(step["next"], 0.9, 1)] for step in stream(["next"])
            ],
        }
        if not np.allclose(ways["served"](), ways["numpy"](), atol=1e-5):
            raise BenchError("the server's statistics differ from NumPy's")
        for turn in range(rounds):
            for name in in_turn(list(ways), turn):
                samples.add("steps", name, steps / seconds_for(ways[name]))
    rates, against = samples.medians("steps"), "Fetching all members for NumPy"
    label = f"{MEMBERS} members of 1 MiB, returning `:mean` and `:q0.9`"
    return [
        Row(f"Steps a second, {label}", rates["served"], against, rates["numpy"], at_least(2)),
        Row(
            "MiB returned for each of those steps",
            sizes[SUMMARY[0]] / MIB,
            against,
            sizes["next"] / MIB,
            at_most(1 / 30),
        ),
    ]


def peak_memory(rounds: int) -> list[Row]:
    active, resident = [], []
    for steps in (100, 10_000):
        with serve(MIB) as server, library.Client(server.target) as client:
            outputs = [*SUMMARY, "next:mean_steps:q0.9"]
            for _ in client.stream("field", steps=steps, every=10, members=MEMBERS, outputs=outputs):
                pass
            active.append(server.ask("status")["devices"][0]["peak_bytes"] / MIB)
            resident.append(server.child.peak_resident_bytes() / MIB)
    return [
        Row(
            "Peak MiB of tensors, 10,000 steps of that ensemble",
            active[1],
            "100 steps",
            active[0],
            at_most(1),
        ),
        Row("Peak resident MiB, the same", resident[1], "100 steps", resident[0], at_most(1.02)),
    ]


def branch(rounds: int) -> list[Row]:
    samples, source, target = Samples(), np.ones(10**8, np.uint8), np.ones(10**8, np.uint8)
    with serve(10**8, max_batch=1) as server, library.Client(server.target) as client:
        sequence = client.sequence("field")
        sequence.step(outputs=["next[0]"])
        for _ in range(rounds):
            forks: list[library.Sequence] = []
            branches = [seconds_for(lambda forks=forks: forks.append(sequence.fork())) for _ in range(9)]  # type: ignore[misc]
            samples.add("ms", "branch", 1000 * statistics.median(branches))
            samples.add("ms", "copy", 1000 * seconds_for(lambda: np.copyto(target, source)))
            if forks[0].branch(outputs=["next[-1]"]) != sequence.branch(outputs=["next[-1]"]):
                raise BenchError("a branch differs from its source")
            for fork in forks:
                fork.close()
    times = samples.medians("ms")
    label = "ms to branch a sequence with 100 MB of state, from Python"
    return [Row(label, times["branch"], "One copy of it in NumPy", times["copy"], at_most(0.1))]


def in_flight(server: Server, requests: Iterator[dict[str, Any]], window: int) -> Iterator[Any]:
    """Keeps so many requests open on one stream, and yields the answers in order."""
    answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
    outputs, pending = [grpcclient.InferRequestedOutput("next[:4]")], 0

    def take() -> Any:
        if isinstance(answer := answers.get(), Exception):
            raise server.child.failure(f"failed a request: {answer}")
        return answer.as_numpy("next[:4]")

    server.client.start_stream(lambda result, error: answers.put(error or result))
    try:
        for request in requests:
            server.client.async_stream_infer(server.model, [], outputs=outputs, **request)
            if (pending := pending + 1) == window:
                pending -= 1
                yield take()
        yield from (take() for _ in range(pending))
    finally:
        server.client.stop_stream(cancel_requests=True)


def durable(rounds: int) -> list[Row]:
    """Each measurement spans two of the default checkpoints."""

    def requests(is_durable: bool, states_position: bool) -> Iterator[dict[str, Any]]:
        position, end, is_last = 0, time.monotonic() + 21, False
        while not is_last:
            is_last, parameters = (
                time.monotonic() > end,
                {"expect_position": position} if states_position else {},
            )
            for id in range(1, 33):
                flags = {"sequence_id": id, "sequence_start": position == 0, "sequence_end": is_last}
                yield {**flags, "parameters": parameters if position else {"durable": is_durable}}
            position += 1

    samples, ways = Samples(), {"plain": (False, True), "durable": (True, True), "asking": (True, False)}
    with serve(MIB) as server:
        for turn in range(min(rounds, 3)):
            for name in in_turn(list(ways), turn):
                began, steps = (
                    time.perf_counter(),
                    sum(1 for _ in in_flight(server, requests(*ways[name]), 32)),
                )
                samples.add("steps", name, steps / (time.perf_counter() - began))
    rates = samples.medians("steps")
    labels = {
        "durable": "Steps a second, 32 durable sequences of 1 MiB",
        "asking": "The same without `expect_position`, so each asks the store",
    }
    return [
        Row(label, rates[name], "Plain sequences", rates["plain"], at_least(0.9))
        for name, label in labels.items()
    ]


def many(rounds: int) -> list[Row]:
    """Each sequence is started, evicted by the others, loaded, stepped and compared with a rollout."""
    peaks = []
    for count in (MANY // 10, MANY):
        with serve(SMALL_BYTES, "--memory", SMALL_BUDGET) as server:
            ids, began = range(1, count + 1), time.perf_counter()
            starts = (
                {"sequence_id": id, "sequence_start": True, "parameters": {"durable": True, "seed": id}}
                for id in ids
            )
            for _ in in_flight(server, starts, WINDOW):
                pass
            got = np.concatenate(list(in_flight(server, ({"sequence_id": id} for id in ids), WINDOW)))
            print(
                f"  {count:,} sequences: {2 * count / (time.perf_counter() - began):,.0f} requests a second"
            )
            peaks.append(server.child.peak_resident_bytes() / MIB)
            # Room is made for all the requests that wait.
            held = server.ask("status")["models"][0]["sequences_active"]
            if not RESIDENT - WINDOW <= held <= RESIDENT:
                raise BenchError(f"expected the budget to hold {RESIDENT} sequences, got {held}")
            rollouts = ({"parameters": {"steps": 2, "every": 2, "seed": id}} for id in ids)
            expected = np.concatenate(list(in_flight(server, rollouts, 1)))
            if wrong := int((got != expected).any(1).sum()):
                raise BenchError(f"{wrong} of {count} sequences are wrong")
    return [
        Row(
            f"Peak resident MiB, {MANY:,} durable sequences with room for {RESIDENT:,}, all correct",
            peaks[1],
            f"{MANY // 10:,} sequences",
            peaks[0],
            at_most(1.1),
        ),
    ]


def seconds_for(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


PARTS = {part.__name__.replace("_", "-"): part for part in (ensemble, peak_memory, branch, durable, many)}


def main() -> int:
    parser = Parser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS), help="default: all")
    parser.add_rounds(5)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", message=".*deprecated")
    rows = [row for part in options.parts for row in PARTS[part](options.rounds)]
    conditions = f"Rates and times are medians of interleaved rounds on {hardware()}. The store is a folder."
    return conclude("state", [comparison(rows), conditions], rows, full_run=options == parser.parse_args([]))


if __name__ == "__main__":
    run_main(main)
