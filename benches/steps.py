"""Step models: stepserve against Triton and against the bare loop, on a small GRU.

A run with no options rewrites its table in docs/performance.md. Exits with 1 if a must-reach figure is
missed, and with 2 if it could not measure.
"""

import contextlib
import importlib.metadata
import shlex
import statistics
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from benchlib import CORES, bare_loop, gru, perf_analyzer, step_load, triton
from benchlib.command_line import Parser, run_main
from benchlib.install import pinned
from benchlib.report import (
    Goal,
    Row,
    Samples,
    at_least,
    at_most,
    comparison,
    conclude,
    hardware,
    in_turn,
    table,
)
from benchlib.server import Server, stepserve

ROWS = ["throughput", "latency", "rollouts", "memory", "startup", "idle"]
# Streams serve Triton at least as well as unary calls do, and more threads only crowd the server out.
LOAD_FLAGS = "--streaming --max-threads 2 --sequence-length 200"
IDLE_SEQUENCES = 10_000

OURS, OUR_ECHO = "stepserve", "stepserve-echo"
LEAN, BATCHING, ECHO = "triton", "triton-batching", "triton-echo"
# No one setting is Triton's best at everything, so each row takes the better of two.
TRITONS = {
    LEAN: ("gru", triton.Settings()),
    BATCHING: ("gru", triton.Settings(queue_delay_us=500, instances=2)),
    ECHO: ("echo", triton.Settings(queue_delay_us=500, instances=2)),
}


@dataclass
class Benchmark:
    rows: set[str]
    seconds: float
    with_triton: bool
    load_flags: list[str]
    server_flags: list[str]
    samples: Samples = field(default_factory=Samples)
    versions: dict[str, str] = field(default_factory=dict)

    def round(self, turn: int) -> None:
        """Servers start afresh in each round, so one lucky memory layout cannot decide a row."""
        if self.rows & {"throughput", "latency", "memory", "startup"}:
            self.client_driven(turn)
        if "rollouts" in self.rows:
            self.rollouts(turn)
        if "idle" in self.rows:
            self.idle(turn)

    def start(self, name: str) -> contextlib.AbstractContextManager[Server]:
        if name in TRITONS:
            return triton.triton(*TRITONS[name], name=name)
        if name == OUR_ECHO:
            return stepserve(gru.folder() / "echo", "echo", *self.server_flags, name=name)
        return stepserve(gru.folder(), gru.NAME, *self.server_flags, name=name)

    def client_driven(self, turn: int) -> None:
        names = [OURS, OUR_ECHO] if "throughput" in self.rows else [OURS]
        if self.with_triton:
            names += [LEAN, BATCHING, ECHO] if "throughput" in self.rows else [LEAN]
        for name in in_turn(names, turn):
            with self.start(name) as server:
                self.versions[name] = server.version
                self.samples.add("startup", name, server.ready_seconds)
                if name not in (ECHO, OUR_ECHO):
                    step_load.check_sequences(server)
                if "latency" in self.rows and name in (OURS, LEAN):
                    self.samples.add("latency", name, self.load(server, 1).median_microseconds)
                if self.rows & {"throughput", "memory"}:
                    self.throughput(name, server)

    def load(self, server: Server, sequences: int) -> perf_analyzer.Result:
        flags = [*perf_analyzer.for_seconds(self.seconds), "--concurrency-range", sequences, *self.load_flags]
        # One connection makes Triton faster and perf_analyzer cheaper.
        return perf_analyzer.measure(server.target, server.model, *flags, one_connection=True)

    def throughput(self, name: str, server: Server) -> None:
        cpu_before = server.child.cpu_seconds()
        result = self.load(server, gru.BATCH)
        self.samples.add("throughput", name, result.per_second)
        self.samples.add("server cores", name, (server.child.cpu_seconds() - cpu_before) / result.seconds)
        self.samples.add("generator cores", name, result.cpu_seconds / result.seconds)
        self.samples.add("memory", name, server.child.resident_bytes() / 2**20)

    def rollouts(self, turn: int) -> None:
        """In short runs, since a shared machine's speed changes within seconds."""
        with self.start(OURS) as server:
            step_load.check_rollouts(server)
            seconds = self.seconds / 6
            steps = max(1000, round(500 * seconds / step_load.rollout_seconds(server, gru.BATCH, 500)))
            loops: list[tuple[str, Callable[[], float]]] = [
                (OURS, lambda: gru.BATCH * steps / step_load.rollout_seconds(server, gru.BATCH, steps))
            ]
            for threads in bare_loop.promising_threads():
                name = f"The bare loop, {threads} thread{'s' * (threads > 1)}"
                loops.append((name, partial(bare_loop.steps_per_second, threads, seconds)))
            for name, steps_per_second in in_turn(loops, turn) * 4:
                self.samples.add("rollouts", name, steps_per_second())

    def idle(self, turn: int) -> None:
        """The difference sought is below the noise of any long run, so two servers trade short ones."""
        with contextlib.ExitStack() as stack:
            servers = {
                name: stack.enter_context(self.start(name)) for name in in_turn(["idle", "empty"], turn)
            }
            step_load.open_sequences(servers["idle"], IDLE_SEQUENCES)
            # A rollout shows a cost at each step, and a client-driven sequence one at each request.
            bursts: list[tuple[str, int, Callable[[Server, int], float]]] = [
                ("idle, rollout", 200, lambda server, steps: step_load.rollout_seconds(server, 1, steps)),
                ("idle, sequence", 25, step_load.sequence_seconds),
            ]
            for measure, steps, seconds_for in bursts:
                seconds: dict[str, list[float]] = {name: [] for name in servers}
                while sum(map(sum, seconds.values())) < self.seconds / 2:
                    for name in in_turn(list(servers), len(seconds["idle"])):
                        seconds[name].append(seconds_for(servers[name], steps))
                for name, values in seconds.items():
                    self.samples.add(measure, name, statistics.median(values) / steps * 1e6)
            step_load.check_still_open(servers["idle"])

    def results(self) -> list[Row]:
        def row(
            measure: str, label: str, against: str, names: list[str], goal: Goal, ours: str = OURS
        ) -> Row:
            medians = self.samples.medians(measure)
            best = max if goal.higher_is_better else min
            theirs = best((medians[name] for name in names if name in medians), default=None)
            return Row(label, medians.get(ours), against, theirs, goal)

        def idle(kind: str, label: str) -> Row:
            label = f"µs a step with {IDLE_SEQUENCES:,} idle sequences, {label}"
            return row(f"idle, {kind}", label, "No idle sequences", ["empty"], at_most(1.1, 1.0), ours="idle")

        loops = {name: rate for name, rate in self.samples.medians("rollouts").items() if name != OURS}
        loop = max(loops, key=loops.__getitem__, default="")
        sequences = f"Steps a second, {gru.BATCH} client-driven sequences"
        rollouts = f"Steps a second, {gru.BATCH} rollouts"
        rows = {
            "throughput": [
                row("throughput", sequences, "Triton", [LEAN, BATCHING], at_least(3)),
                row("throughput", sequences, "Triton's echo model", [ECHO], at_least(2)),
            ],
            "latency": [
                row("latency", "Median latency, 1 sequence, µs", "Triton", [LEAN], at_most(0.5, 0.25))
            ],
            "rollouts": [row("rollouts", rollouts, loop, [loop], at_least(0.75, 0.9))],
            "memory": [
                row("memory", "Resident memory after serving, MiB", "Triton", [LEAN], at_most(0.4, 0.25))
            ],
            "startup": [row("startup", "Seconds from launch to ready", "Triton", [LEAN], at_most(0.5, 0.25))],
            "idle": [idle("rollout", "in a rollout"), idle("sequence", "driven from Python")],
        }
        return [row for name in ROWS if name in self.rows for row in rows[name]]

    def cpu_shares(self) -> str:
        if "throughput" not in self.rows:
            return ""
        labels = {OURS: "stepserve, GRU", OUR_ECHO: "stepserve, echo"} | {
            name: f"Triton, {'echo' if name == ECHO else 'GRU'}, {settings}"
            for name, (_, settings) in TRITONS.items()
        }
        rates, server, generator = map(
            self.samples.medians, ["throughput", "server cores", "generator cores"]
        )
        rows = [
            [
                labels[name],
                f"{rate:,.0f}",
                f"{server[name] / CORES:.0%}",
                f"{generator[name] / CORES:.0%}",
                f"{server[name] / rate * 1e6:.0f}",
                f"{generator[name] / rate * 1e6:.0f}",
            ]
            for name, rate in rates.items()
        ]
        header = [
            "Server",
            "Steps a second",
            "Server's CPU share",
            "perf_analyzer's CPU share",
            "Server's CPU µs a step",
            "perf_analyzer's CPU µs a step",
        ]
        return (
            f"With {gru.BATCH} sequences, the server and the load generator share the cores. "
            f"Once perf_analyzer takes most of them, it is the limit.\n\n{table(header, rows)}"
        )

    def conditions(self, rounds: int) -> str:
        versions = [f"stepserve {self.versions[OURS]}"] if OURS in self.versions else []
        versions.append(f"PyTorch {importlib.metadata.version('torch')}")
        if LEAN in self.versions:
            versions.append(f"Triton {self.versions[LEAN]} with its Python backend")
        versions.append(f"perf_analyzer from tritonclient {pinned('perf-analyzer', 'tritonclient')}")
        return (
            f"Medians of {rounds} interleaved rounds on {hardware()}. {', '.join(versions)}, "
            f"run for {self.seconds:g} s at a time over one connection with `{shlex.join(self.load_flags)}`."
        )


def main() -> int:
    parser = Parser(description=__doc__)
    parser.add_argument(
        "--rows", nargs="+", choices=ROWS, default=ROWS, help="what to measure (default: all)"
    )
    parser.add_rounds(7)
    parser.add_seconds(3)
    parser.add_argument("--no-triton", action="store_true", help="leave Triton out")
    parser.add_argument("--load-flags", default=LOAD_FLAGS, help="for perf_analyzer (default: '%(default)s')")
    parser.add_server_flags()
    options = parser.parse_args()

    benchmark = Benchmark(
        rows=set(options.rows),
        seconds=options.seconds,
        with_triton=not options.no_triton,
        load_flags=shlex.split(options.load_flags),
        server_flags=options.server_flags,
    )
    for turn in range(options.rounds):
        print(f"round {turn + 1} of {options.rounds}", file=sys.stderr)
        benchmark.round(turn)
    rows = benchmark.results()
    parts = [comparison(rows), benchmark.cpu_shares(), benchmark.conditions(options.rounds)]
    return conclude("steps", parts, rows, full_run=options == parser.parse_args([]))


if __name__ == "__main__":
    run_main(main)
