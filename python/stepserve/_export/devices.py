"""Chooses the devices, and copies the caller's module to them."""

import copy
import itertools
from collections.abc import Sequence

import torch
from torch import nn

from .._options import ExportError
from .errors import explained, require_choice


def device_of(module: nn.Module) -> torch.device:
    tensors = itertools.chain(module.parameters(), module.buffers())
    return next((tensor.device for tensor in tensors), torch.device("cpu"))


def choose_devices(
    module: nn.Module, wanted: str | torch.device | Sequence[str] | None
) -> list[torch.device]:
    names = [wanted] if isinstance(wanted, str | torch.device) else wanted or [str(device_of(module))]
    with explained("device"):
        devices = {torch.device(name).type: torch.device(name) for name in names}
    for kind in devices:
        require_choice("device", kind, ("cpu", "cuda"))
    if "cuda" in devices and not torch.cuda.is_available():
        raise ExportError("device: PyTorch finds no GPU, and a program for `cuda` must be exported on one")
    return list(devices.values())


def on_device(module: nn.Module, device: torch.device) -> nn.Module:
    current = device_of(module)
    if current.type == device.type and device.index in (None, current.index):
        return module
    with explained(f"could not copy the module to {device}", "Move it there before exporting."):
        return copy.deepcopy(module).to(device)
