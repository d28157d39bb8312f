"""Trains a small LSTM to predict the next reading of a wave, and exports it with its state fed back."""

import argparse
from pathlib import Path

import torch
from torch import Tensor, nn

import stepserve

LAYERS = 2
WIDTH = 32


class Predictor(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(1, WIDTH, LAYERS)
        self.head = nn.Linear(WIDTH, 1)

    def forward(self, reading: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        output, state = self.lstm(reading[None], state)
        return self.head(output[0]), state


def train() -> Predictor:
    torch.manual_seed(0)
    model = Predictor()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for _ in range(150):
        speed, phase = 0.2 + 0.6 * torch.rand(32, 1), 6.3 * torch.rand(32, 1)
        waves = torch.sin(torch.arange(25)[:, None, None] * speed + phase)
        loss = nn.functional.mse_loss(model.head(model.lstm(waves[:-1])[0]), waves[1:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return model


def export(folder: Path) -> None:
    state = (torch.zeros(LAYERS, 1, WIDTH), torch.zeros(LAYERS, 1, WIDTH))
    stepserve.export(
        train(),
        (torch.zeros(1, 1), state),
        folder,
        output_names=["prediction", "state_next"],
        # The name of a tuple stands for both of its tensors.
        feed={"state": "state_next"},
        inputs={"state": stepserve.Input(batch_axis=1, init="zeros")},
        outputs={"state_next": stepserve.Output(send=False)},
        format="torchscript",
        advertise="sequence",
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to write the model, such as models/lstm")
    export(parser.parse_args().folder)
