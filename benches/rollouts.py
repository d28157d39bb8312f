"""Served rollouts against the Python loops that they replace.

A run that changes no option but --cache rewrites its table in docs/performance.md. Exits with 1 if a
must-reach figure is missed, and with 2 if it could not measure.
"""

import contextlib
import importlib.metadata
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import tritonclient.grpc as grpcclient
from benchlib import BENCHES, CORES, ROOT, WORK, BenchError
from benchlib.command_line import Parser, run_main
from benchlib.install import cached, run
from benchlib.process import Child, launch
from benchlib.report import (
    Goal,
    Row,
    Samples,
    at_least,
    at_most,
    conclude,
    cpu_name,
    hardware,
    in_turn,
    number,
    table,
)
from benchlib.server import Server, stepserve
from benchlib.workloads import SEED, WORKLOADS, Floats

VARIANTS = {"torchscript": "TorchScript", "aoti": "AOTInductor", "tuned": "AOTInductor, tuned"}
EXAMPLES = {"frames": "frames", "chronos": "forecast"}
MEMORY, EAGER = "memory", "eager"
# More than the longest window, so that the check sees a model read only its own outputs.
CHECK_STEPS = 5
MEMORY_STEPS = 10
MEMORY_ROUNDS = 3
TUNED_AGAINST_EAGER = {"gru-1": at_least(2, 3), "gru-32": at_least(1.5, 2)}
# This checkout's exporter and examples, whatever is installed.
ENVIRONMENT = {"PYTHONPATH": os.pathsep.join(str(ROOT / folder) for folder in ("python", "examples"))}


def goal_against_loop(workload: str, variant: str) -> Goal:
    if (workload, variant) == ("gru-32", "torchscript"):
        return at_least(1.0, 1.3)
    return at_least(0.9, 2 if workload == "noise" else 1.0)


def exported(cache: Path, model: str, variant: str) -> Path:
    """The model's folder, which is made again when anything that went into it has changed."""
    script = BENCHES / "rollout_models.py"
    sources = [script, *sorted((ROOT / "python/stepserve/_export").glob("*.py"))]
    if model in EXAMPLES:
        sources.append(ROOT / "examples" / EXAMPLES[model] / "export.py")
    recipe = [importlib.metadata.version("torch"), cpu_name(), str(CORES), *map(Path.read_text, sources)]

    def fill(folder: Path) -> None:
        run(sys.executable, script, model, variant, folder, env=ENVIRONMENT)

    return cached(cache / f"{model}-{variant}", "\n".join(recipe), fill)


def program_in(folder: Path) -> Path:
    return next(folder.glob("model.pt*"))


@dataclass(frozen=True)
class PythonLoops:
    """The process that runs the Python loops. A `program` of None stands for the eager module."""

    child: Child

    def seconds(self, workload: str, program: Path | None, steps: int, result: Path | None = None) -> float:
        requests, answers = self.child.process.stdin, self.child.process.stdout
        assert requests and answers
        request = {"workload": workload, "program": program, "steps": steps, "result": result}
        print(json.dumps(request, default=str), file=requests, flush=True)
        if not (answer := answers.readline()):
            raise self.child.failure("stopped")
        return float(answer)

    def last_output(self, workload: str, program: Path | None, steps: int) -> Floats:
        with tempfile.TemporaryDirectory() as folder:
            self.seconds(workload, program, steps, Path(folder, "last.npy"))
            last: Floats = np.load(Path(folder, "last.npy"))
            return last


@contextlib.contextmanager
def python_loops() -> Iterator[PythonLoops]:
    with launch(
        "python-loop", [sys.executable, BENCHES / "rollout_loop.py"], ENVIRONMENT, pipes=True
    ) as child:
        yield PythonLoops(child)


def roll_out(server: Server, workload: str, steps: int) -> tuple[float, Floats]:
    """One request for all the rows: the seconds from sending it to its answer, and the last step's output."""
    chosen = WORKLOADS[workload]
    first = chosen.first()
    inputs = [grpcclient.InferInput(chosen.input, list(first.shape), "FP32").set_data_from_numpy(first)]
    outputs = [grpcclient.InferRequestedOutput(chosen.output)]
    parameters = {"steps": steps, "every": steps, "seed": SEED}
    began = time.perf_counter()
    try:
        result = server.client.infer(server.model, inputs, outputs=outputs, parameters=parameters)
    except grpcclient.InferenceServerException as error:
        raise server.child.failure(f"failed a request: {error}") from error
    return time.perf_counter() - began, result.as_numpy(chosen.output)[:, 0]


def served_seconds(server: Server, workload: str, steps: int) -> float:
    return roll_out(server, workload, steps)[0]


def require_equal(what: str, found: Floats, expected: Floats) -> None:
    if found.shape != expected.shape:
        raise BenchError(f"{what} has the shape {found.shape}, where {expected.shape} was expected")
    if not np.allclose(found, expected, rtol=1e-3, atol=1e-4):
        raise BenchError(
            f"{what} differs from the expected result by up to {np.abs(found - expected).max():g}"
        )


@dataclass
class TimedLoop:
    """Runs as many steps as it can do in the time allowed, so that a slow one does not hold up the rest."""

    name: str
    seconds_for: Callable[[int], float]
    steps: int = 1

    def warm_up(self, seconds: float) -> None:
        while (taken := self.seconds_for(self.steps)) < seconds / 4:
            self.steps *= 4
        self.steps = max(2, round(self.steps * seconds / taken))

    def steps_per_second(self, seconds: float) -> float:
        rate = self.steps / self.seconds_for(self.steps)
        self.steps = max(2, round(rate * seconds))
        return rate


@dataclass
class Benchmark:
    workloads: list[str]
    variants: list[str]
    cache: Path
    rounds: int
    seconds: float
    server_flags: list[str]
    samples: Samples = field(default_factory=Samples)
    version: str = ""

    def folders(self, workload: str) -> dict[str, Path]:
        chosen = WORKLOADS[workload]
        wanted = (variant for variant in chosen.variants if variant in self.variants)
        return {variant: exported(self.cache, chosen.model, variant) for variant in wanted}

    def measure(self) -> None:
        # Everything is exported before anything is timed.
        chosen = {workload: folders for workload in self.workloads if (folders := self.folders(workload))}
        if not chosen:
            raise BenchError("none of these workloads has any of these programs")
        for folder in chosen.pop(MEMORY, {}).values():
            for _ in range(min(self.rounds, MEMORY_ROUNDS)):
                self.peak_memory(folder)
        if chosen:
            with python_loops() as loops:
                for workload, folders in chosen.items():
                    self.compare(workload, folders, loops)

    @contextlib.contextmanager
    def serve(self, folder: Path) -> Iterator[Server]:
        with stepserve(folder, folder.name, *self.server_flags, name=f"stepserve-{folder.name}") as server:
            self.version = server.version
            yield server

    def compare(self, workload: str, folders: dict[str, Path], loops: PythonLoops) -> None:
        expected = loops.last_output(workload, None, CHECK_STEPS)
        timed_loops = [TimedLoop(EAGER, partial(loops.seconds, workload, None))]
        with contextlib.ExitStack() as stack:
            for variant, folder in folders.items():
                server, program = stack.enter_context(self.serve(folder)), program_in(folder)
                _, served = roll_out(server, workload, CHECK_STEPS)
                require_equal(f"{folder.name}, served,", served, expected)
                require_equal(
                    f"{folder.name}, in Python,", loops.last_output(workload, program, CHECK_STEPS), expected
                )
                timed_loops += [
                    TimedLoop(f"served {variant}", partial(served_seconds, server, workload)),
                    TimedLoop(f"loop {variant}", partial(loops.seconds, workload, program)),
                ]
            for timed in timed_loops:
                timed.warm_up(self.seconds)
            for turn in range(self.rounds):
                for timed in in_turn(timed_loops, turn):
                    self.samples.add(workload, timed.name, timed.steps_per_second(self.seconds))

    def peak_memory(self, folder: Path) -> None:
        """Both processes are new, since the kernel's record of a peak lasts as long as they do."""
        with python_loops() as loops:
            expected = loops.last_output(MEMORY, program_in(folder), MEMORY_STEPS)
            self.samples.add(MEMORY, "loop", loops.child.peak_resident_bytes() / 2**20)
        with self.serve(folder) as server:
            _, served = roll_out(server, MEMORY, MEMORY_STEPS)
            self.samples.add(MEMORY, "served", server.child.peak_resident_bytes() / 2**20)
        require_equal(f"{folder.name}, served,", served, expected)

    def rates(self) -> Iterator[tuple[str, str, float, float, float]]:
        """Each workload and variant, with the rates of the server, the Python loop and the eager loop."""
        for workload in self.workloads:
            medians = self.samples.medians(workload)
            for variant in VARIANTS:
                if (served := medians.get(f"served {variant}")) is not None:
                    yield workload, variant, served, medians[f"loop {variant}"], medians[EAGER]

    def comparisons(self) -> list[Row]:
        rows = []
        for workload, variant, served, loop, eager in self.rates():
            label = f"{WORKLOADS[workload].label}, {VARIANTS[variant]}"
            rows.append(Row(label, served, "The Python loop", loop, goal_against_loop(workload, variant)))
            if variant == "tuned":
                rows.append(Row(label, served, "The eager loop", eager, TUNED_AGAINST_EAGER[workload]))
        if peaks := self.samples.medians(MEMORY):
            label = f"Peak MiB, {WORKLOADS[MEMORY].label}"
            rows.append(Row(label, peaks["served"], "The Python loop", peaks["loop"], at_most(1.0, 0.7)))
        return rows

    def figures(self) -> list[str]:
        header = [
            "Steps a second",
            "Program",
            "Served",
            "Python loop",
            "Served ÷ loop",
            "Eager loop",
            "Served ÷ eager",
        ]
        rows = [
            [
                WORKLOADS[workload].label,
                VARIANTS[variant],
                *map(number, [served, loop, served / loop, eager, served / eager]),
            ]
            for workload, variant, served, loop, eager in self.rates()
        ]
        parts = [table(header, rows)] if rows else []
        if peaks := self.samples.medians(MEMORY):
            header = ["Peak resident memory, MiB", "Program", "Served", "Python loop", "Served ÷ loop"]
            figures = map(number, [peaks["served"], peaks["loop"], peaks["served"] / peaks["loop"]])
            parts.append(table(header, [[WORKLOADS[MEMORY].label, VARIANTS["torchscript"], *figures]]))
        parts.append(
            f"Medians of {self.rounds} interleaved rounds of about {self.seconds:g} s on {hardware()}. "
            f"stepserve {self.version}, PyTorch {importlib.metadata.version('torch')}. "
            "A step advances every row. A served time includes sending the first input and receiving "
            "the last output."
        )
        return parts


def main() -> int:
    parser = Parser(description=__doc__)
    parser.add_argument(
        "--workloads",
        nargs="+",
        choices=WORKLOADS,
        default=list(WORKLOADS),
        help="what to measure (default: all)",
    )
    parser.add_argument(
        "--programs", nargs="+", choices=VARIANTS, default=list(VARIANTS), help="default: all"
    )
    parser.add_rounds(5)
    parser.add_seconds(0.8)
    parser.add_argument(
        "--cache",
        type=Path,
        default=WORK / "rollouts",
        help="where exported models are kept (default: %(default)s)",
    )
    parser.add_server_flags()
    options = parser.parse_args()

    benchmark = Benchmark(
        workloads=list(dict.fromkeys(options.workloads)),
        variants=options.programs,
        cache=options.cache.resolve(),
        rounds=options.rounds,
        seconds=options.seconds,
        server_flags=options.server_flags,
    )
    benchmark.measure()
    full_run = options == parser.parse_args([f"--cache={options.cache}"])
    return conclude("rollouts", benchmark.figures(), benchmark.comparisons(), full_run=full_run)


if __name__ == "__main__":
    run_main(main)
