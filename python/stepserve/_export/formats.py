"""The formats in which a program can be saved."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from . import aoti, torchscript
from .program import Program, Runner


@dataclass(frozen=True)
class Format:
    suffix: str
    save: Callable[[Program, torch.device, Path], set[str]]
    """Returns the inputs to record as `read_only`."""
    load: Callable[[Path], Runner]


FORMATS = {
    "aoti": Format(".pt2", aoti.save, aoti.load),
    "torchscript": Format(".pt", torchscript.save, torchscript.load),
}
