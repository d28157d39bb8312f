"""`Client.map` over many short series through Chronos-Bolt, against Chronos's own pipeline.

A run that changes no option but --cache rewrites its table in docs/performance.md. Exits with 1 if a
must-reach figure is missed, and with 2 if it could not measure.
"""

import importlib.metadata
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from benchlib import CORES, ROOT, WORK, BenchError
from benchlib.command_line import Parser, positive_int, run_main
from benchlib.install import cached
from benchlib.report import Row, Samples, at_least, comparison, conclude, hardware, in_turn
from benchlib.server import stepserve as serve
from benchlib.workloads import SEED, Floats
from chronos import ChronosBoltPipeline

import stepserve

MODEL = "amazon/chronos-bolt-tiny"
HORIZON = 64
SHORTEST, LONGEST = 24, 120
# The model reads its context in patches of 16 values, so padding up to one of these costs it nothing.
PADDED_LENGTHS = [*range(16, 257, 16), 512, 1024, 2048]
MAX_BATCH = 256
BATCH_SIZES = [16, 32, 64, 128, 256, 512, 1024]
TUNING_ROUNDS = 3
# Each side's compute threads spin for a while after their last work.
PAUSE_SECONDS = 0.25
GOAL = at_least(0.9, 1.0)


def exported(cache: Path, pipeline: ChronosBoltPipeline) -> Path:
    """The model's folder, which is made again when anything that went into it has changed."""

    def fill(folder: Path) -> None:
        history = stepserve.Input(shape=[-1], pad=math.nan, pad_side="start", pad_to=PADDED_LENGTHS)
        stepserve.export(
            lambda history: {"quantiles": pipeline.model(context=history).quantile_preds},
            torch.sin(torch.arange(64) / 8)[None],
            folder,
            inputs={"history": history},
            format="torchscript",
            max_batch=MAX_BATCH,
        )

    sources = [Path(__file__), *sorted((ROOT / "python/stepserve/_export").glob("*.py"))]
    return cached(cache / "chronos", "\n".join([torch.__version__, *map(Path.read_text, sources)]), fill)


def short_series(count: int) -> list[Floats]:
    """A level, a trend, a weekly season and noise, in lengths that are in no order."""
    random = np.random.default_rng(SEED)

    def one(days: Any) -> Floats:
        level, trend, season, phase = random.uniform([50, -0.2, 1, 0], [150, 0.5, 20, 7])
        values = level + trend * days + season * np.sin((days + phase) * 2 * np.pi / 7)
        return np.asarray(values + random.normal(0, 2, len(days)), np.float32)

    return [one(np.arange(length)) for length in random.integers(SHORTEST, LONGEST + 1, count)]


def long_format(series: list[Floats]) -> pd.DataFrame:
    lengths = list(map(len, series))
    days = pd.date_range(end="2025-12-31", periods=LONGEST)
    return pd.DataFrame(
        {
            "item_id": np.repeat([f"item {index}" for index in range(len(series))], lengths),
            "timestamp": np.concatenate([days[-length:] for length in lengths]),
            "target": np.concatenate(series),
        }
    )


def predict(pipeline: ChronosBoltPipeline, series: list[Floats], batch_size: int) -> Floats:
    """The pipeline pads a batch to its longest series, so it gets them in order of length."""
    order = np.argsort(list(map(len, series)), kind="stable")
    tensors = [torch.from_numpy(series[index]) for index in order]
    with torch.inference_mode():
        batches = [
            pipeline.predict(tensors[first : first + batch_size], HORIZON)
            for first in range(0, len(tensors), batch_size)
        ]
    forecasts: Floats = torch.cat(batches).numpy()[np.argsort(order)]
    return forecasts


def predict_frame(pipeline: ChronosBoltPipeline, frame: pd.DataFrame, batch_size: int) -> pd.DataFrame:
    with torch.inference_mode():
        return pipeline.predict_df(frame, prediction_length=HORIZON, batch_size=batch_size)


def require_close(found: Any, expected: Any) -> None:
    if found.shape != expected.shape or not np.allclose(found, expected, rtol=1e-4, atol=1e-3):
        raise BenchError("the served forecasts differ from the pipeline's")


def check_list(found: list[stepserve.Result], expected: Floats) -> None:
    require_close(np.stack([result["quantiles"].T for result in found]), expected)


def check_frame(found: pd.DataFrame, expected: pd.DataFrame) -> None:
    require_close(found.iloc[:, -9:].to_numpy(), expected.iloc[:, -9:].to_numpy())
    if any((found[name].to_numpy() != expected[name].to_numpy()).any() for name in ("item_id", "timestamp")):
        raise BenchError("the served forecasts have other items or times than the pipeline's")


@dataclass(frozen=True)
class Workload:
    label: str
    served: Callable[[], Any]
    peer_name: str
    peer: Callable[[int], Any]
    """Takes a batch size."""
    check: Callable[[Any, Any], None]


def compare(workload: Workload, count: int, rounds: int) -> Row:
    def medians(measure: str, calls: dict[str, Callable[[], Any]], rounds: int) -> dict[str, float]:
        samples = Samples()
        for turn in range(rounds):
            for name in in_turn(list(calls), turn):
                time.sleep(PAUSE_SECONDS)
                began = time.perf_counter()
                calls[name]()
                samples.add(measure, name, count / (time.perf_counter() - began))
        return samples.medians(measure)

    workload.check(workload.served(), workload.peer(BATCH_SIZES[0]))
    peers: dict[str, Callable[[], Any]] = {str(size): partial(workload.peer, size) for size in BATCH_SIZES}
    tuning = medians(f"{workload.peer_name} by batch size", peers, min(rounds, TUNING_ROUNDS))
    # The best two go on, since noise may have swapped them.
    finalists = {size: peers[size] for size in sorted(tuning, key=tuning.__getitem__)[-2:]}
    rates = medians(workload.label, {"served": workload.served, **finalists}, rounds)
    best = max(finalists, key=rates.__getitem__)
    against = f"`{workload.peer_name}`, in batches of {best}"
    return Row(f"Series a second, {workload.label}", rates["served"], against, rates[best], GOAL)


def main() -> int:
    parser = Parser(description=__doc__)
    parser.add_argument("--series", type=positive_int, default=1000, help="default: %(default)s")
    parser.add_rounds(9)
    parser.add_argument(
        "--cache", type=Path, default=WORK / "map", help="where the model is kept (default: %(default)s)"
    )
    parser.add_server_flags()
    options = parser.parse_args()

    torch.set_num_threads(CORES)
    try:
        pipeline = ChronosBoltPipeline.from_pretrained(MODEL)
    except OSError as error:
        raise BenchError(f"cannot load {MODEL}: {error}") from error
    folder = exported(options.cache.resolve(), pipeline)
    series = short_series(options.series)
    frame = long_format(series)
    with (
        serve(folder, folder.name, *options.server_flags) as server,
        stepserve.Client(server.target) as client,
    ):
        forecast = partial(client.map, folder.name, time_axis=-1, horizon=HORIZON, progress=False)
        workloads = [
            Workload(
                "a list of arrays",
                partial(forecast, series),
                "predict",
                partial(predict, pipeline, series),
                check_list,
            ),
            Workload(
                "a DataFrame",
                partial(forecast, frame, by="item_id", time="timestamp"),
                "predict_df",
                partial(predict_frame, pipeline, frame),
                check_frame,
            ),
        ]
        try:
            rows = [compare(workload, options.series, options.rounds) for workload in workloads]
        except stepserve.RequestError as error:
            raise server.child.failure(f"failed a request: {error}") from error
        versions = {name: importlib.metadata.version(name) for name in ("torch", "chronos-forecasting")}
        method = (
            f"Medians of {options.rounds} interleaved rounds over {options.series:,} series on {hardware()}. "
            f"stepserve {server.version}, PyTorch {versions['torch']}, "
            f"chronos-forecasting {versions['chronos-forecasting']}."
        )
    full_run = options == parser.parse_args([f"--cache={options.cache}"])
    return conclude("map", [comparison(rows), method], rows, full_run=full_run)


if __name__ == "__main__":
    run_main(main)
