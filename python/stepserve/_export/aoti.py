"""Compiles a program into an AOTInductor package, and loads it back."""

import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from .._options import ExportError
from .cells import PlainCells
from .errors import explained
from .program import Program, Runner
from .record import add_record
from .samples import free_dimensions, program_inputs, sample
from .writes import unwritten_by_inductor, unwritten_by_program

_PLAIN = {
    # Lower limits, at least 2 for a free dimension, would refuse one row. The check runs one.
    "aot_inductor.check_lowerbound": False,
    # The server picks the number of threads, not the machine that compiles.
    "cpp.dynamic_threads": True,
}
_TUNED = _PLAIN | {
    "freezing": True,
    "max_autotune": True,
    "autotune_num_choices_displayed": 0,
    "max_autotune_report_choices_stats": False,
}


def save(program: Program, device: torch.device, path: Path) -> set[str]:
    """Returns the names of the inputs that the package never writes into."""
    exported = trace(program, device)
    advice = 'format="torchscript" needs no compiler, and supports more operators.'
    with explained("AOTInductor failed to compile", advice):
        return _compile(program, exported, path, _PLAIN)


def save_tuned(program: Program, device: torch.device, path: Path) -> set[str]:
    """Like `save`, with the weights frozen and laid out for matrix products generated for their shapes."""
    exported = trace(program, device)
    with _sums_in_registers():
        try:
            return _compile(program, exported, path, _TUNED | {"max_autotune_gemm_backends": "CPP"})
        except Exception:
            # Not every product can be generated. Given a choice, Inductor takes longer, timing each one.
            return _compile(program, exported, path, _TUNED | {"max_autotune_gemm_backends": "ATEN,CPP"})


def trace(program: Program, device: torch.device) -> ExportedProgram:
    if any(isinstance(part, torch.jit.ScriptModule) for part in program.flat.modules()):
        raise ExportError('AOTInductor cannot compile a scripted or traced module; pass format="torchscript"')
    advice = (
        'Remove what torch.export cannot follow (the cause above has details), or try format="torchscript".'
    )
    with explained("torch.export failed", advice), PlainCells():
        module = _with_backward_inlined(program, device) if program.differentiates else program.flat
        with torch.no_grad(), warnings.catch_warnings():
            # PyTorch's own recurrent layers set this off.
            warnings.filterwarnings("ignore", message=r"The tensor attributes? \S*_flat_weights")
            inputs = _largest_inputs(program, device)
            return torch.export.export(
                module, inputs, dynamic_shapes=_dynamic_shapes(program, inputs, module)
            )


def _compile(
    program: Program, exported: ExportedProgram, path: Path, settings: Mapping[str, object]
) -> set[str]:
    with torch.no_grad():
        with unwritten_by_inductor(len(program.inputs)) as unwritten:
            torch._inductor.aoti_compile_and_package(
                exported, package_path=str(path), inductor_configs=dict(settings)
            )
        add_record(path, tuned="freezing" in settings)
        return {program.inputs[position].name for position in unwritten & unwritten_by_program(exported)}


def load(path: Path) -> Runner:
    package = torch._inductor.aoti_load_package(str(path))

    def run(*tensors: Tensor) -> Any:
        # The server's own call. The package's wrapper would blur the timing of a small step.
        with _input_checks():
            return package.loader.boxed_run(list(tensors))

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
        return _SeparateArguments(trace(_largest_inputs(program, device)))


class _SeparateArguments(nn.Module):
    def __init__(self, traced: nn.Module) -> None:
        super().__init__()
        self.traced = traced

    def forward(self, *tensors: Tensor) -> Any:
        return self.traced(tensors)


@contextmanager
def _sums_in_registers() -> Iterator[None]:
    """Has GCC keep the running sums of a generated product in registers. Inductor has no setting for flags.

    With AVX-512 there are 24 sums. GCC clears so many with `memset`, then stores each at every multiply.
    """
    from torch._inductor import cpp_builder

    usual = cpp_builder._get_optimization_cflags

    def flags(compiler: str, min_optimize: bool = False) -> tuple[list[str], list[str]]:
        compiling, linking = usual(compiler, min_optimize)
        if not min_optimize and cpp_builder._is_gcc(compiler):
            # Inductor adds a dash to each.
            compiling = [
                *compiling,
                "fno-tree-loop-distribute-patterns",
                "-param=max-completely-peel-times=32",
            ]
        return compiling, linking

    with patch.object(cpp_builder, "_get_optimization_cflags", flags):
        yield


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
