"""1080p frames through shared memory, against the same stock client over a socket.

A run with no options rewrites its table in docs/performance.md. Exits with 1 if a must-reach figure is
missed, and with 2 if it could not measure. For a quick look, try `--rounds 1 --seconds 0.2`.
"""

import importlib.metadata
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
import tritonclient.grpc as grpcclient
import tritonclient.http as httpclient
from benchlib.command_line import Parser, run_main
from benchlib.frame_load import SHAPE, Model, Way, frames_per_second, ways
from benchlib.report import Row, Samples, at_least, comparison, conclude, hardware, in_turn, table
from benchlib.server import Server
from benchlib.server import stepserve as serve

import stepserve

MODELS = {
    "A frame in, a thumbnail out": Model("thumbnail", lambda frame: frame[:, ::60, ::60]),
    "A frame in, a frame out": Model("negative", lambda frame: ~frame),
}
CLIENTS = {"gRPC": grpcclient, "HTTP": httpclient}
SIDES = {"Shared memory": True, "The socket": False}
# The ways that do best in a first, shorter try go on to the rounds.
FINALISTS = 2
GOAL = at_least(4)


@dataclass(frozen=True)
class Best:
    way: Way
    frames_per_second: float


def export(model: Model, folder: Path) -> None:
    example = torch.zeros(SHAPE, dtype=torch.uint8)
    stepserve.export(
        lambda frame: {"result": model.step(frame)},
        example,
        folder / model.name,
        format="torchscript",
        max_batch=1,
    )


def measure(model: Model, options: list[Way], rounds: int, seconds: float) -> dict[str, Best]:
    """Each side's best way of using the client."""
    entrants = []
    for side, shared in SIDES.items():
        tried = {way: frames_per_second(way, model, shared, seconds / 2) for way in options}
        entrants += [(side, way) for way in sorted(options, key=tried.__getitem__)[-FINALISTS:]]
    samples = Samples()
    for turn in range(rounds):
        for side, way in in_turn(entrants, turn):
            samples.add(side, str(way), frames_per_second(way, model, SIDES[side], seconds))
    results = [(side, Best(way, samples.medians(side)[str(way)])) for side, way in entrants]
    return dict(sorted(results, key=lambda result: result[1].frames_per_second))


def measure_all(server: Server, unix: str, rounds: int, seconds: float) -> dict[str, dict[str, Best]]:
    results = {}
    for label, model in MODELS.items():
        for client, protocol in CLIENTS.items():
            print(f"{label}, {client}", file=sys.stderr)
            options = ways(protocol, server.target, unix)
            results[f"{label}, {client}"] = measure(model, options, rounds, seconds)
    return results


def main() -> int:
    parser = Parser(description=__doc__)
    parser.add_rounds(7)
    parser.add_seconds(1.5)
    parser.add_server_flags()
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as temporary:
        models, unix = Path(temporary, "models"), f"unix:{temporary}/socket"
        for model in MODELS.values():
            export(model, models)
        # Models load in the order of their names.
        with serve(models, "thumbnail", "--shared-memory", "--listen", unix, *options.server_flags) as server:
            results, version = measure_all(server, unix, options.rounds, options.seconds), server.version

    ours, theirs = SIDES
    rows = [
        Row(label, best[ours].frames_per_second, theirs, best[theirs].frames_per_second, GOAL)
        for label, best in results.items()
    ]
    chosen = [[label, *(str(best[side].way) for side in SIDES)] for label, best in results.items()]
    conditions = (
        f"Frames a second, as medians of {options.rounds} interleaved rounds of {options.seconds:g} s on "
        f"{hardware()}. stepserve {version}, tritonclient {importlib.metadata.version('tritonclient')}. "
        "These ways of calling did best:"
    )
    parts = [comparison(rows), conditions, table(["Measure", *SIDES], chosen)]
    return conclude("shared-memory", parts, rows, full_run=options == parser.parse_args([]))


if __name__ == "__main__":
    run_main(main)
