"""Finds each output's batch axis and free dimensions, by changing one size at a time and watching."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from .._options import ExportError, Output
from . import tree
from .errors import curable_at, explained, listed
from .samples import Batch, free_dimensions, sample
from .specs import InputSpec, OutputSpec, Shape, is_free, matches, require_dtype


def describe_outputs(
    run: Callable[[Batch], Sequence[Tensor]],
    inputs: Sequence[InputSpec],
    names: Sequence[str],
    options: Mapping[str, Output | None],
    batch_sizes: Sequence[int],
) -> list[OutputSpec]:
    chosen: dict[str, Output] = {}
    for key, option in sorted(options.items()):
        if isinstance(option, Output):
            chosen |= dict.fromkeys(tree.select(key, names, "outputs", "output"), option)
        elif option is not None:
            raise ExportError(f"outputs[{key!r}]: expected a stepserve.Output, got {type(option).__name__}")

    by_rows = {}
    for rows in batch_sizes[:2]:
        with on_batch_of(rows, inputs):
            by_rows[rows] = run(sample(inputs, rows))
    specs = [
        _describe(name, chosen.get(name, Output()), {rows: values[index] for rows, values in by_rows.items()})
        for index, name in enumerate(names)
    ]

    rows = batch_sizes[0]
    named = {size for spec in inputs for size in spec.shape if isinstance(size, str)}
    for label, free in free_dimensions(inputs).items():
        advice = 'Dimensions that must be equal need the same name, as in shape=["tokens"].'
        with explained(f"forward failed with dimension `{label}` at {free.other}", advice):
            resized = run(sample(inputs, rows, {label: free.other}))
        for spec, before, after in zip(specs, by_rows[rows], resized, strict=True):
            for axis, sizes in enumerate(zip(_row(before, spec), _row(after, spec), strict=True)):
                if sizes[0] != sizes[1]:
                    follows = label in named and sizes == (free.usual, free.other)
                    spec.shape[axis] = label if follows and not is_free(spec.shape[axis]) else -1
    for spec in specs:
        _check_max_shape(spec)
    if len(done := [spec.name for spec in specs if spec.options.done]) > 1:
        raise ExportError(f"only one output may be done, got {listed(done)}; combine them in the module")
    return specs


@contextmanager
def on_batch_of(rows: int, inputs: Sequence[InputSpec]) -> Iterator[None]:
    """Explains a failure of a module that has run on its example."""
    example_rows = len(inputs[0].example)
    advice = (
        f"If it runs only on a batch like the example, pass batch_sizes=[{example_rows}]. If it takes one "
        "sample, pass batched=False. If its batch axis is not the first, say so with Input(batch_axis=...)."
    )
    with curable_at(example_rows), explained(f"forward failed on a batch of {rows}", advice):
        yield


def _describe(name: str, options: Output, by_rows: Mapping[int, Tensor]) -> OutputSpec:
    what, value = f"output `{name}`", next(iter(by_rows.values()))
    require_dtype(what, value.dtype)
    if options.done and value.dtype != torch.bool:
        raise ExportError(f"{what}: done needs a bool, got {value.dtype}")
    if options.finite and not value.is_floating_point():
        raise ExportError(f"{what}: finite needs floats, got {value.dtype}")
    for axis in range(value.ndim) if options.batch_axis is None else [options.batch_axis]:
        row = [size for other, size in enumerate(value.shape) if other != axis]
        if all(list(x.shape) == [*row[:axis], rows, *row[axis:]] for rows, x in by_rows.items()):
            shape: Shape = [*row]
            return OutputSpec(name, options, value.dtype, shape, axis)
    found = " and ".join(f"{list(x.shape)} for a batch of {rows}" for rows, x in by_rows.items())
    expected = "one batch axis" if options.batch_axis is None else f"the batch on axis {options.batch_axis}"
    raise ExportError(
        f"{what}: expected {expected}, got shape {found}. "
        f'Return a value for each row, or leave it out with outputs={{"{name}": None}}. '
        "If the module takes one sample, pass batched=False"
    )


def _row(value: Tensor, spec: OutputSpec) -> Sequence[int]:
    return value.movedim(spec.batch_axis, 0).shape[1:]


def _check_max_shape(spec: OutputSpec) -> None:
    bounds = spec.options.max_shape
    if bounds is not None and not matches(spec.shape, bounds):
        raise ExportError(f"output `{spec.name}`: max_shape {list(bounds)} does not fit shape {spec.shape}")
