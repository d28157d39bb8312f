"""Exports Chronos-Bolt, which forecasts 64 values at a time, as a step that can forecast any number."""

import argparse
import math
from pathlib import Path
from typing import Any

import torch
from chronos import ChronosBoltPipeline
from torch import Tensor, nn

import stepserve

MODEL = "amazon/chronos-bolt-tiny"
CONTEXT = 2048
QUANTILES = 9


class Fork(nn.Module):
    """Starts one path for each quantile, so that a client sends its history only once."""

    def forward(self, history: Tensor) -> Tensor:
        return history.unsqueeze(1).repeat(1, QUANTILES, 1)


class Step(nn.Module):
    """Forecasts from every path and pools the results, as `ChronosBoltPipeline.predict` does.

    Feeding back the median alone would be nine times cheaper, but its band would never widen.
    """

    def __init__(self, pipeline: ChronosBoltPipeline) -> None:
        super().__init__()
        self.model = pipeline.model
        self.levels = nn.Buffer(torch.tensor(pipeline.quantiles))

    def forward(self, paths: Tensor, step: Tensor) -> Tensor:
        # [rows, path, quantile, time]
        forecasts = self.model(context=paths.flatten(0, 1)).quantile_preds.unflatten(0, (-1, QUANTILES))
        pooled = torch.quantile(forecasts.flatten(1, 2), self.levels, dim=1).transpose(0, 1)
        # At the first step all paths are equal, and there is nothing to pool.
        return torch.where(step[:, None, None] == 0, forecasts[:, 0], pooled)


def export(folder: Path, **options: Any) -> None:
    """`options` are passed on to `stepserve.export`."""
    history = torch.sin(torch.arange(CONTEXT) / 8)[None]
    stepserve.export(
        Step(ChronosBoltPipeline.from_pretrained(MODEL)),
        {"paths": Fork()(history), "step": torch.tensor([0])},
        folder,
        feed={"paths": "quantiles"},
        inputs={
            "paths": stepserve.Input(window=1, init="start.paths"),
            "step": stepserve.Input(fill="step"),
        },
        start=stepserve.Start(
            Fork(),
            history,
            # Chronos reads NaN as a missing value; zeros would change the forecast.
            inputs={"history": stepserve.Input(pad=math.nan, pad_side="start")},
            output_names=["paths"],
        ),
        **{"format": "torchscript", "max_batch": 4, **options},
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to write the model, such as models/chronos")
    export(parser.parse_args().folder)
