"""Forecasts the last years of the Mauna Loa CO2 record from the decades before, in one request.

The series is in the public domain and comes with statsmodels: C. D. Keeling and T. P. Whorf (2004),
Carbon Dioxide Information Analysis Center, Oak Ridge National Laboratory.
"""

import argparse
import math
import time

import numpy as np
import pandas as pd
import tritonclient.grpc as triton
from numpy.typing import NDArray
from statsmodels.datasets import co2

CONTEXT = 2048
VALUES_PER_STEP = 64

Array = NDArray[np.float32]


def forecast(client: triton.InferenceServerClient, model: str, history: Array, length: int) -> Array:
    """The quantiles 0.1 to 0.9 of the next `length` values, as [9, length]. NaN marks a gap in `history`."""
    row = history[None, -CONTEXT:]  # The server pads a shorter one.
    request = triton.InferInput("history", list(row.shape), "FP32").set_data_from_numpy(row)
    result = client.infer(model, [request], parameters={"steps": math.ceil(length / VALUES_PER_STEP)})
    steps: Array = result.as_numpy("quantiles")[0]  # [step, quantile, value]
    return np.hstack(list(steps))[:, :length]


def plot(past: pd.Series, future: pd.DataFrame, width: int = 72, height: int = 16) -> str:
    series = pd.concat([past.to_frame("measured"), future])
    columns = series.groupby(np.arange(len(series)) * width // len(series)).mean()
    levels = np.linspace(columns.max().max(), columns.min().min(), height)
    rows = ((levels[0] - columns) / (levels[0] - levels[1])).round()

    def mark(column: pd.Series, row: int) -> str:
        if column["median"] == row:
            return "o"
        if column["measured"] == row:
            return "*"
        return "." if column["high"] <= row <= column["low"] else " "

    lines = [
        f"{level:5.0f} |" + "".join(mark(column, row) for _, column in rows.iterrows()).rstrip()
        for row, level in enumerate(levels)
    ]
    ticks = "".join(f"{series.index[x * len(series) // width]:%Y-%m}".ljust(12) for x in range(0, width, 12))
    legend = "* measured   o forecast median   . 10% to 90% band"
    return "\n".join([*lines, "      +" + "-" * width, f"       {ticks.rstrip()}", f"       {legend}"])


def table(future: pd.DataFrame, rows: int = 8) -> str:
    lines = ["week ending  ahead  median   10% to 90%   measured"]
    for ahead in sorted({math.ceil(len(future) * row / rows) for row in range(1, rows + 1)}):
        week = future.iloc[ahead - 1]
        lines.append(
            f"{week.name:%Y-%m-%d}   {ahead:5}  {week['median']:6.1f}  "
            f"{week['low']:5.1f} - {week['high']:5.1f}  {week['measured']:8.1f}"
        )
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="127.0.0.1:8001")
    parser.add_argument("--model", default="chronos")
    parser.add_argument("--weeks", type=int, default=256, help="how many to hold back and forecast")
    args = parser.parse_args()
    series = co2.load_pandas().data["co2"]
    if not 0 < args.weeks < len(series):
        parser.error(f"--weeks: expected 1 to {len(series) - 1}, got {args.weeks}")
    past, measured = series[: -args.weeks], series[-args.weeks :]

    with triton.InferenceServerClient(args.target) as client:
        began = time.perf_counter()
        quantiles = forecast(client, args.model, past.to_numpy(np.float32), args.weeks)
        seconds = time.perf_counter() - began

    future = measured.to_frame("measured").assign(low=quantiles[0], median=quantiles[4], high=quantiles[8])
    print(f"Weekly CO2 at Mauna Loa, in ppm: a forecast from the record up to {past.index[-1]:%Y-%m-%d}\n")
    print(plot(past[-104:], future), table(future), sep="\n\n")
    error = (future["median"] - future["measured"]).abs().mean()
    print(
        f"\n{args.weeks} weeks, from a model that predicts {VALUES_PER_STEP} at a time, "
        f"in one gRPC request of {seconds:.2f} s. Mean error {error:.1f} ppm."
    )


if __name__ == "__main__":
    main()
