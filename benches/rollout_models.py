"""The rollout benchmark's models: how each is exported, and the loop that one would write for it by hand.

Run as `rollout_models.py MODEL VARIANT FOLDER`, it exports one. Imports are late, so that the process whose
memory is measured holds only what its own loop needs.
"""

import importlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

Step = Callable[..., Any]
Noise = Callable[[Tensor], Tensor]
Loop = Callable[[Step, Tensor, int, Noise], Tensor]
"""Takes a step function, the first input, a number of steps and `torch.randn_like`. Gives the last output."""

VARIANTS: dict[str, dict[str, Any]] = {
    "torchscript": {"format": "torchscript"},
    "aoti": {"format": "aoti", "tune": False},
    "tuned": {"format": "aoti", "tune": True},
}


class Gru(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.cell, self.head = nn.GRUCell(64, 256), nn.Linear(256, 64)

    def forward(self, x: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
        h = self.cell(x, h)
        return self.head(h), h


def export_gru(module: nn.Module, folder: Path, **options: Any) -> None:
    import stepserve

    stepserve.export(
        module,
        (torch.zeros(1, 64), torch.zeros(1, 256)),
        folder,
        feed={"x": "y", "h": "h_next"},
        inputs={"h": stepserve.Input(init="zeros")},
        output_names=["y", "h_next"],
        **options,
    )


def loop_gru(step: Step, x: Tensor, steps: int, noise: Noise) -> Tensor:
    h = torch.zeros(len(x), 256)
    for _ in range(steps):
        x, h = step(x, h)
    return x


class Convolutions(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = nn.Conv2d(12, 16, 3, padding=1), nn.Conv2d(16, 3, 3, padding=1)

    def forward(self, frames: Tensor) -> tuple[Tensor]:
        return (self.second(self.first(frames.flatten(1, 2)).relu()),)


def export_convolutions(module: nn.Module, folder: Path, **options: Any) -> None:
    import stepserve

    stepserve.export(
        module,
        torch.zeros(1, 4, 3, 128, 128),
        folder,
        feed={"frames": "frame"},
        inputs={"frames": stepserve.Input(window=0)},
        output_names=["frame"],
        max_batch=8,
        **options,
    )


def loop_window(step: Step, frames: Tensor, steps: int, noise: Noise) -> Tensor:
    for _ in range(steps):
        (frame,) = step(frames)
        frames = torch.cat([frames[:, 1:], frame[:, None]], 1)
    return frames[:, -1]


class Stencil(nn.Module):
    def forward(self, field: Tensor, noise: Tensor) -> tuple[Tensor]:
        return (0.5 * field + 0.24 * (field.roll(1, 1) + field.roll(-1, 1)) + 0.1 * noise,)


def export_stencil(module: nn.Module, folder: Path, **options: Any) -> None:
    import stepserve

    stepserve.export(
        module,
        (torch.zeros(1, 2**16), torch.zeros(1, 2**16)),
        folder,
        feed={"field": "field_next"},
        inputs={"noise": stepserve.Input(fill="normal")},
        output_names=["field_next"],
        max_batch=16,
        **options,
    )


def loop_stencil(step: Step, field: Tensor, steps: int, noise: Noise) -> Tensor:
    for _ in range(steps):
        (field,) = step(field, noise(field))
    return field


class Sum(nn.Module):
    def forward(self, total: Tensor, x: Tensor) -> tuple[Tensor]:
        return (total + x,)


def export_sum(module: nn.Module, folder: Path, **options: Any) -> None:
    import stepserve

    stepserve.export(
        module,
        (torch.zeros(1, 2**18), torch.zeros(1, 2**18)),
        folder,
        feed={"total": "total_next"},
        inputs={"total": stepserve.Input(init="zeros")},
        output_names=["total_next"],
        max_batch=8,
        **options,
    )


def loop_sum(step: Step, x: Tensor, steps: int, noise: Noise) -> Tensor:
    total = torch.zeros_like(x)
    for _ in range(steps):
        (total,) = step(total, x)
    return total


class Decay(nn.Module):
    def forward(self, level: Tensor) -> tuple[Tensor]:
        return (0.9 * level + 0.1,)


def export_decay(module: nn.Module, folder: Path, **options: Any) -> None:
    import stepserve

    example, feed = torch.zeros(1, 3_125_000), {"level": "level_next"}
    stepserve.export(module, example, folder, feed, output_names=["level_next"], max_batch=8, **options)


def loop_decay(step: Step, level: Tensor, steps: int, noise: Noise) -> Tensor:
    for _ in range(steps):
        (level,) = step(level)
    return level


def example(name: str) -> Any:
    return importlib.import_module(f"{name}.export")


def eager_loop_frames(model: Step, first: Tensor, steps: int, noise: Noise) -> Tensor:
    """The module takes a list, so its loop copies no window."""
    frames = list(first.unbind(1))
    for _ in range(steps):
        frames = [*frames[1:], model({"frames": frames})["frame"]]
    return frames[-1]


def chronos() -> nn.Module:
    forecast = example("forecast")
    module: nn.Module = forecast.Step(forecast.ChronosBoltPipeline.from_pretrained(forecast.MODEL))
    return module


def loop_chronos(step: Step, history: Tensor, steps: int, noise: Noise) -> Tensor:
    paths = history[:, None].repeat(1, 9, 1)
    for position in range(steps):
        (quantiles,) = step(paths, torch.full((len(paths),), position))
        paths = torch.cat([paths[..., 64:], quantiles], -1)
    return paths[..., -64:]


def eager_loop_chronos(model: Step, history: Tensor, steps: int, noise: Noise) -> Tensor:
    return loop_chronos(lambda *inputs: (model(*inputs),), history, steps, noise)


@dataclass(frozen=True)
class Model:
    build: Callable[[], nn.Module]
    export: Callable[..., None]
    loop: Loop
    eager_loop: Loop | None = None
    """Where the module is not called as its saved program is."""

    def module(self) -> nn.Module:
        torch.manual_seed(0)
        return self.build().eval()


MODELS = {
    "gru": Model(Gru, export_gru, loop_gru),
    "convolutions": Model(Convolutions, export_convolutions, loop_window),
    "noise": Model(Stencil, export_stencil, loop_stencil),
    "sum": Model(Sum, export_sum, loop_sum),
    "decay": Model(Decay, export_decay, loop_decay),
    "frames": Model(
        lambda: example("frames").Ripples(),
        lambda _, folder, **options: example("frames").export(folder, 256, max_batch=8, **options),
        loop_window,
        eager_loop_frames,
    ),
    "chronos": Model(
        chronos,
        lambda _, folder, **options: example("forecast").export(folder, **options),
        loop_chronos,
        eager_loop_chronos,
    ),
}

if __name__ == "__main__":
    name, variant, folder = sys.argv[1:]
    MODELS[name].export(MODELS[name].module(), Path(folder), **VARIANTS[variant])
