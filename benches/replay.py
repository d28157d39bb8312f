"""Record and replay on the small GRU: what recording costs, and how fast a replay runs in-process.

A run with no options rewrites its table in docs/performance.md. Exits with 1 if a must-reach figure is
missed, and with 2 if it could not measure.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchlib import BINARY, WORK, BenchError, gru, perf_analyzer, step_load
from benchlib.command_line import Parser, run_main
from benchlib.report import Row, Samples, at_least, comparison, conclude, hardware, in_turn
from benchlib.server import stepserve
from steps import LOAD_FLAGS

PLAIN, RECORDING, REPLAY, VERIFYING = "plain", "recording", "replay", "replay --verify"


def served(seconds: float, *flags: object) -> float:
    """Steps a second for client-driven sequences, loaded as in steps.py."""
    with stepserve(gru.folder(), gru.NAME, *flags) as server:
        step_load.check_sequences(server)
        load = [*perf_analyzer.for_seconds(seconds), "--concurrency-range", gru.BATCH, *LOAD_FLAGS.split()]
        return perf_analyzer.measure(server.target, server.model, *load, one_connection=True).per_second


def replayed(recording: Path, *flags: str) -> float:
    """Steps a second. A warning fails it too: a recording with messages dropped would have been cheaper."""
    command = [BINARY, "replay", recording, "--model", gru.folder(), "--speed", "max", "--json", *flags]
    words = [*map(str, command), "--concurrency", str(gru.BATCH)]
    result = subprocess.run(words, capture_output=True, text=True, check=False)
    if result.returncode != 0 or "are missing" in result.stderr:
        raise BenchError(f"the replay exited with {result.returncode}:\n{result.stderr}")
    return float(json.loads(result.stdout)["steps_per_second"])


def measure(rounds: int, seconds: float) -> Samples:
    samples = Samples()
    WORK.mkdir(parents=True, exist_ok=True)
    for turn in range(rounds):
        print(f"round {turn + 1} of {rounds}", file=sys.stderr)
        # Beside the build, since the temporary folder may be in memory.
        with tempfile.TemporaryDirectory(dir=WORK) as folder:
            recording = Path(folder, "traffic.mcap")
            for name in in_turn([PLAIN, RECORDING], turn):
                flags = ["--record", recording] if name == RECORDING else []
                samples.add("steps", name, served(seconds, *flags))
            samples.add("steps", REPLAY, replayed(recording))
            samples.add("steps", VERIFYING, replayed(recording, "--verify"))
    return samples


def main() -> int:
    parser = Parser(description=__doc__)
    # Many short rounds, since the cost of recording is less than the drift between two long ones.
    parser.add_rounds(11)
    parser.add_seconds(1.5)
    options = parser.parse_args()

    rates = measure(options.rounds, options.seconds).medians("steps")
    labels = {
        RECORDING: "Steps a second, serving with `--record`",
        REPLAY: "Steps a second, `replay --speed max` in-process",
        VERIFYING: "The same with `--verify`",
    }
    against = "Serving without recording", rates[PLAIN]
    rows = [Row(label, rates[name], *against, at_least(0.9)) for name, label in labels.items()]
    conditions = (
        f"Medians of {options.rounds} interleaved rounds on {hardware()}. perf_analyzer drives "
        f"{gru.BATCH} sequences for {options.seconds:g} s at a time. Each replay plays that round's "
        f"recording with `--concurrency {gru.BATCH}`, and has no connection or load generator to pay for."
    )
    return conclude("replay", [comparison(rows), conditions], rows, full_run=options == parser.parse_args([]))


if __name__ == "__main__":
    run_main(main)
