"""Compiles a program into an AOTInductor package, and loads it back."""

import os
import re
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
from .errors import curable_at, explained
from .lowering import batched, largest_inputs, lowered
from .modules import has_sparse, is_scripted
from .program import Program, Runner
from .record import add_record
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
    if is_scripted(program.flat):
        raise ExportError('AOTInductor cannot compile a scripted or traced module; pass format="torchscript"')
    advice = (
        'Remove what torch.export cannot follow (the cause above has details), or try format="torchscript".'
    )
    inputs = largest_inputs(program, device)
    with explained("torch.export failed", advice), PlainCells():
        module: nn.Module = program.flat
        if program.uses_vmap:
            module = batched(program, device)
        elif program.differentiates or has_sparse(program.flat):
            module = lowered(program, inputs)
        with torch.no_grad(), warnings.catch_warnings(), _fixed_batch_explained(program):
            # PyTorch's own recurrent layers set this off.
            warnings.filterwarnings("ignore", message=r"The tensor attributes? \S*_flat_weights")
            return torch.export.export(
                module, inputs, dynamic_shapes=_dynamic_shapes(program, inputs, module)
            )


@contextmanager
def _fixed_batch_explained(program: Program) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if len(program.batch_sizes) == 1 or not re.search("Constraints violated|specialized", str(error)):
            raise
        advice = (
            "The module fixes a size that was to be free. If that is the batch, pass "
            f'batch_sizes=[{program.example_rows}], or try format="torchscript".'
        )
        with curable_at(program.example_rows), explained("torch.export failed", advice):
            raise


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


def _dynamic_shapes(program: Program, inputs: tuple[Tensor, ...], module: nn.Module) -> Any:
    shapes = torch.export.ShapesCollection()
    for spec, tensor in zip(program.inputs, inputs, strict=True):
        axes = spec.free_axes + ([spec.batch_axis] if len(program.batch_sizes) > 1 else [])
        shapes[tensor] = dict.fromkeys(axes, torch.export.Dim.DYNAMIC)
    return shapes.dynamic_shapes(module, inputs)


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
