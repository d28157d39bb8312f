"""Runs the caller's own loop, and compares a program with it, stepped by the server's rules."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._options import ExportError, Input
from . import tree
from .check import Checker, next_value
from .errors import explained, listed
from .noise import Draw, Lifted, Recorder
from .program import Program, Runner
from .samples import Batch, free_dimensions, sample
from .specs import InputSpec

Loop = Callable[[Any, int], Iterable[Any]]

_USUAL_STEPS = 5
_MOST_STEPS = 64


@dataclass(frozen=True)
class Reference:
    results: list[Any]
    """What the loop gave for each step."""
    draws: list[Draw]
    steps: int
    """How many it was asked for."""


def run_loop(loop: Loop, example: object, options: Mapping[str, Input], max_steps: int | None) -> Reference:
    """The module must be as it was before any call."""
    steps, recorder = _count_steps(options.values(), max_steps), Recorder()
    example = tree.map_tensors(lambda x: x.detach().clone(), example)
    with explained("reference failed"), Lifted(recorder):
        # Copied one by one, since a generator may write the next step into the same tensor.
        results = [_tensors(result) for result in islice(loop(example, steps), steps)]
    return Reference(results, recorder.draws, steps)


def compare(reference: Reference, program: Program, checker: Checker, runner: Runner) -> None:
    free = free_dimensions(program.inputs)
    sizes = {
        label: free[label].usual if spec.options.pad_to else spec.example.shape[axis + 1]
        for spec in program.inputs
        for axis, label in spec.free.items()
    }
    rows, unused = program.example_rows, list(reference.draws)
    batch = sample(program.inputs, rows, sizes)
    running = torch.ones(rows, dtype=torch.bool)
    for number, result in enumerate(reference.results, 1):
        expected = _by_name(program, result)
        for spec in program.inputs:
            if spec.options.fill in ("normal", "uniform"):
                batch[spec.name] = _next_noise(spec, unused)
            if not spec.allows(batch[spec.name][running]):
                raise ExportError(
                    f"reference: the server would stop before step {number}, where `{spec.name}` is outside "
                    "its range or max_shape"
                )
        with explained(f"reference: the program failed at step {number}"):
            actual = checker.run_any_rows(runner, batch)
        if difference := checker.difference(
            *({k: x[k][running] for k in expected} for x in (actual, expected))
        ):
            raise ExportError(
                f"the export differs from the reference loop at step {number}: {difference}\n"
                "Compare feed, state and the inputs' options with what the loop does between steps. "
                "If this is only rounding, raise `tolerance`."
            )
        for output in program.outputs:
            if output.options.done:
                running &= ~actual[output.name].reshape(rows, -1).any(1)
        if not running.any():
            return
        batch = {spec.name: next_value(spec, batch[spec.name], actual) for spec in program.inputs}
    if len(reference.results) < reference.steps:
        found = len(reference.results) or "none"
        raise ExportError(f"reference: expected the outputs of each of {reference.steps} steps, got {found}")


def _count_steps(options: Iterable[Input], max_steps: int | None) -> int:
    """A schedule with an end is run to it, since the last step is often special."""
    ends = [x.range[-1] + 1 for x in options if isinstance(x, Input) and x.fill == "step" and x.range]
    last = min([*ends, max_steps or float("inf")])
    return int(last) if last <= _MOST_STEPS else _USUAL_STEPS


def _tensors(result: Any) -> Any:
    arrays = {name: x for name, x in tree.walk(result, "") if isinstance(x, Tensor | np.ndarray | np.generic)}
    copies = {name: torch.as_tensor(x).detach().to("cpu", copy=True) for name, x in arrays.items()}
    return tree.rebuild(result, "", copies)


def _by_name(program: Program, result: Any) -> Batch:
    """A step's outputs may be what `forward` returns, a dict with some of them, or one tensor."""
    results = program.flat.results
    given = {results.resolve(name): x for name, x in tree.walk(result, "") if isinstance(x, Tensor)}
    if isinstance(result, Mapping) and given and given.keys() <= program.module_axes.keys():
        named = given
    elif results.fits(result):
        named = dict(zip(results.names, results.tensors(result), strict=True))
    else:
        sizes = {
            spec.name: program.example_rows * math.prod(map(_size, spec.shape)) for spec in program.outputs
        }
        alike = [x for x in results.names if isinstance(result, Tensor) and sizes[x] == result.numel()]
        if len(alike) != 1:
            raise ExportError(
                "reference: expected for each step what forward returns, or a dict with some of "
                f"{listed(results.names)}; got {_sketch(result)}"
            )
        named = {alike[0]: result}
    rows = program.example_rows
    batch = {}
    for name, value in named.items():
        axis = program.module_axes[name]
        if axis is not None and value.shape[axis : axis + 1] != (rows,):
            raise ExportError(
                f"reference: expected `{name}` with {rows} rows on axis {axis}, got {_sketch(value)}"
            )
        batch[name] = value.expand(rows, *value.shape) if axis is None else value.movedim(axis, 0)
    return batch


def _size(size: int | str) -> int:
    return size if isinstance(size, int) else -1


def _sketch(result: Any) -> str:
    if isinstance(result, Tensor):
        return f"a tensor of shape {list(result.shape)}"
    return f"{type(result).__name__} with {listed(name for name, _ in tree.walk(result, '') if name)}"


def _next_noise(spec: InputSpec, unused: list[Draw]) -> Tensor:
    """The loop's next draw of the right kind and size. It may draw none in a step that needs none."""
    example = spec.example.movedim(0, spec.batch_axis) if spec.has_batch_axis else spec.example[0]
    for index, draw in enumerate(unused):
        if draw.kind == spec.options.fill and draw.value.numel() == example.numel():
            value = unused.pop(index).value.reshape(example.shape).to(spec.dtype)
            return value.movedim(spec.batch_axis, 0) if spec.has_batch_axis else value.expand_as(spec.example)
    return spec.example
