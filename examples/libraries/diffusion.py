"""A `diffusers` sampler, with its noise drawn by the server. Images at different steps share a batch."""

import argparse
from pathlib import Path

import numpy as np
import torch
from diffusers import DDIMScheduler, UNet2DModel
from numpy.typing import NDArray
from torch import Tensor

import stepserve

STEPS, SIDE = 10, 16


def sampler() -> tuple[UNet2DModel, DDIMScheduler]:
    """With random weights, in place of your trained ones."""
    torch.manual_seed(0)
    unet = UNet2DModel(
        sample_size=SIDE,
        block_out_channels=(32, 32),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    )
    scheduler = DDIMScheduler()
    scheduler.set_timesteps(STEPS)
    return unet.eval(), scheduler


def generate(
    folder: Path, unet: UNet2DModel, scheduler: DDIMScheduler, noise: Tensor, seed: int
) -> NDArray[np.float32]:
    """`noise` is `[rows, 3, SIDE, SIDE]`, and so are the images."""
    stepserve.export(
        lambda x, index: scheduler.step(unet(x, t := scheduler.timesteps[index]).sample, t, x, eta=1.0),
        (noise[:1], torch.tensor(0)),
        folder,
        feed={"x": "prev_sample"},
        inputs={"index": stepserve.Input(fill="step", range=(0, STEPS - 1))},
        lift_noise=True,
        format="torchscript",
    )
    with stepserve.serve(folder) as client:
        return client.rollout(folder.name, {"x": noise}, steps=STEPS, every=STEPS, seed=seed)["prev_sample"][
            :, 0
        ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to write the model, such as models/diffusion")
    print(generate(parser.parse_args().folder, *sampler(), torch.randn(4, 3, SIDE, SIDE), seed=1).shape)
