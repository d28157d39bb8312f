"""Borrows the caller's module, and copies it to other devices."""

import copy
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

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


@contextmanager
def borrowed(module: nn.Module) -> Iterator[None]:
    """Puts `module` in eval mode, then undoes that and whatever `forward` stored on it.

    A deep copy would be simpler, but doubles the weights and fails on modules that hold a lock or a graph.
    """
    if not isinstance(module, nn.Module):
        raise ExportError(f"expected a torch.nn.Module, got {type(module).__name__}")
    flags = [(part, part.training) for part in module.modules()]
    plain = [part for part in module.modules() if not isinstance(part, torch.jit.ScriptModule)]
    tables = [(table, dict(table)) for part in plain for table in (vars(part), part._buffers)]
    buffers = [(buffer, buffer.detach().clone()) for buffer in module.buffers()]
    try:
        module.eval()
        yield
    finally:
        for part, training in flags:  # Parents first, since `train` also sets the children.
            part.train(training)
        for table, entries in tables:
            table.clear()
            table.update(entries)
        for buffer, value in buffers:
            if not torch.equal(buffer, value):
                buffer.data.copy_(value)
