"""Compiles a program into an AOTInductor package, and loads it back."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .._options import ExportError
from .errors import explained
from .program import Program, Runner
from .samples import free_dimensions, program_inputs, sample


def save(program: Program, device: torch.device, path: Path) -> None:
    if any(isinstance(part, torch.jit.ScriptModule) for part in program.flat.modules()):
        raise ExportError('AOTInductor cannot compile a scripted or traced module; pass format="torchscript"')
    advice = (
        'Remove what torch.export cannot follow (the cause above has details), or try format="torchscript".'
    )
    with explained("torch.export failed", advice):
        module = _with_backward_inlined(program, device) if program.differentiates else program.flat
        with torch.no_grad(), warnings.catch_warnings():
            # PyTorch's own recurrent layers set this off.
            warnings.filterwarnings("ignore", message=r"The tensor attributes? \S*_flat_weights")
            inputs = _largest_inputs(program, device)
            exported = torch.export.export(
                module, inputs, dynamic_shapes=_dynamic_shapes(program, inputs, module)
            )
    advice = 'format="torchscript" needs no compiler, and supports more operators.'
    with explained("AOTInductor failed to compile", advice), torch.no_grad():
        torch._inductor.aoti_compile_and_package(
            exported,
            package_path=str(path),
            inductor_configs={
                # Lower limits, at least 2 for a free dimension, would refuse one row. The check runs one.
                "aot_inductor.check_lowerbound": False,
                # The server picks the number of threads, not the machine that compiles.
                "cpp.dynamic_threads": True,
            },
        )


def load(path: Path) -> Runner:
    package = torch._inductor.aoti_load_package(str(path))

    def run(*tensors: Tensor) -> Any:
        with _input_checks():
            return package(*tensors)

    return run


def _largest_inputs(program: Program, device: torch.device) -> tuple[Tensor, ...]:
    """PyTorch turns its own choices of kernel into limits: a convolution compiled at 2 rows refuses 16."""
    sizes = {label: free.largest for label, free in free_dimensions(program.inputs).items()}
    return program_inputs(program.inputs, sample(program.inputs, program.batch_sizes[-1], sizes), device)


def _dynamic_shapes(program: Program, inputs: tuple[Tensor, ...], module: nn.Module) -> Any:
    shapes = torch.export.ShapesCollection()
    for spec, tensor in zip(program.inputs, inputs, strict=True):
        axes = [axis + (axis >= spec.batch_axis) for axis in spec.free]
        axes += [spec.batch_axis] if len(program.batch_sizes) > 1 else []
        shapes[tensor] = dict.fromkeys(axes, torch.export.Dim.DYNAMIC)
    return shapes.dynamic_shapes(module, inputs)


def _with_backward_inlined(program: Program, device: torch.device) -> nn.Module:
    """Records `autograd.grad` as the plain operators it runs, so the program needs no autograd."""
    from torch.fx.experimental import _config, proxy_tensor

    # Duck shaping would tie the batch to any other dimension of the same size.
    with torch.enable_grad(), _config.patch(use_duck_shape=False):  # type: ignore[attr-defined]
        trace = proxy_tensor.make_fx(
            lambda tensors: tuple(value.detach() for value in program.flat(*tensors)),
            tracing_mode="symbolic",
            _allow_non_fake_inputs=True,
        )
        return _Spread(trace(_largest_inputs(program, device)))


class _Spread(nn.Module):
    def __init__(self, traced: nn.Module) -> None:
        super().__init__()
        self.traced = traced

    def forward(self, *tensors: Tensor) -> Any:
        return self.traced(tensors)


@contextmanager
def _input_checks() -> Iterator[None]:
    """As in the server. Without them a package reads past an input of a size it was not compiled for."""
    name = "AOTI_RUNTIME_CHECK_INPUTS"
    before = os.environ.get(name)
    os.environ[name] = "1"
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before
