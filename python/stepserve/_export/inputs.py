"""Turns example tensors and the caller's options into input specs, refusing what the server would."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._options import ExportError, Input
from . import tree
from .arguments import Arguments
from .errors import explained, require_choice
from .noise import Draw
from .specs import InputSpec, Shape, dtype_name, is_free, matches, require_dtype


def choose_constants(names: Collection[str], options: Mapping[str, Input], fed: Collection[str]) -> list[str]:
    constants = [name for name, chosen in options_by_tensor(options, names).items() if chosen.constant]
    for key, option in options.items():
        if option.constant and option != Input(constant=True):
            raise ExportError(f"input `{key}`: a constant takes no other option")
    if both := [name for name in constants if name in fed]:
        raise ExportError(f"input `{both[0]}`: a constant cannot be fed back")
    if len(constants) == len(names):
        raise ExportError("every tensor in example_inputs is a constant, and a program needs an input")
    return constants


def options_by_tensor(options: Mapping[str, Input], names: Collection[str]) -> dict[str, Input]:
    chosen: dict[str, Input] = {}
    # Sorted, so that the options of `state.0` win over those of `state`.
    for key, option in sorted(options.items()):
        if not isinstance(option, Input):
            raise ExportError(f"inputs[{key!r}]: expected a stepserve.Input, got {type(option).__name__}")
        chosen |= dict.fromkeys(tree.select(key, names, "inputs", "input"), option)
    return chosen


def describe_inputs(
    arguments: Arguments,
    options: Mapping[str, Input],
    windows: Collection[str],
    constants: Collection[str],
    batched: bool,
) -> list[InputSpec]:
    """`windows` names the arguments fed by a single output: a list among them becomes one stacked input."""
    lists = [name for name, node in arguments.leaves(windows) if _is_list_of_tensors(node)]
    nodes = {
        name: node for name, node in arguments.leaves(lists) if isinstance(node, Tensor) or name in lists
    }
    chosen = options_by_tensor(options, nodes)
    specs = [
        _describe(name, node, chosen.get(name, Input()), batched and tree.tensors(node)[0].ndim > 0)
        for name, node in nodes.items()
        if name not in constants
    ]
    rows = _common_rows([spec for spec in specs if spec.has_batch_axis])
    for spec in specs:
        spec.example = spec.example.expand(rows, *spec.example.shape[1:])
    _require_same_free_sizes(specs)
    return specs


def describe_state(
    name: str, value: Tensor, axis: int | None, rows: int, options: Mapping[str, Input]
) -> InputSpec:
    chosen = options.get(name, Input())
    if chosen.constant:
        raise ExportError(f"state `{name}` cannot be a constant")
    init = ("example" if value.any() else "zeros") if chosen.init is None else chosen.init
    spec = _describe(name, value, replace(chosen, batch_axis=axis or 0, init=init), axis is not None)
    spec.example, spec.feed = spec.example.expand(rows, *spec.example.shape[1:]), f"{name}_next"
    return spec


def describe_noise(index: int, draw: Draw, axis: int | None, rows: int) -> InputSpec:
    value = draw.value
    if axis is not None and value.shape[axis] != rows:
        # The module has merged the batch with another axis.
        with explained("lift_noise: a draw does not divide among the rows"):
            value = value.unflatten(axis, (rows, -1))
    spec = _describe(f"noise.{index}", value, Input(batch_axis=axis or 0, fill=draw.kind), axis is not None)
    spec.example, spec.noise = spec.example.expand(rows, *spec.example.shape[1:]), draw.kind
    return spec


def _is_list_of_tensors(node: object) -> bool:
    held = tree.children(node)
    return bool(held and not tree.is_record(node) and all(isinstance(x, Tensor) for x in held.values()))


def _describe(name: str, node: Any, options: Input, has_batch_axis: bool) -> InputSpec:
    what = f"input `{name}`"
    if options.batch_axis and not has_batch_axis:
        raise ExportError(f"{what}: the module takes it with no batch axis, so it has no batch_axis")
    axis = options.batch_axis if has_batch_axis else None
    if isinstance(node, Tensor):
        example = _batch_first(what, node, axis)
    else:
        if len({(entry.shape, entry.dtype) for entry in node}) > 1:
            found = ", ".join(f"{dtype_name(entry.dtype)} {list(entry.shape)}" for entry in node)
            raise ExportError(f"{what}: a list fed by one output must hold equal tensors, got {found}")
        example = torch.stack([_batch_first(what, entry, axis) for entry in node], dim=1)
    require_dtype(what, example.dtype)
    shape = _shape(what, options, example)
    _check_padding(what, options, shape, example)
    spec = InputSpec(name, options, example, shape, _max_shape(what, options, shape))
    spec.window, spec.has_batch_axis = options.window, has_batch_axis
    if not isinstance(node, Tensor):
        if options.window not in (None, 0):
            raise ExportError(f"{what}: a list is a window along axis 0, got window={options.window}")
        spec.stacked_from, spec.window = node, 0
    spec.init = _init(what, spec)
    _check_fill(what, spec)
    _check_bounds(what, spec)
    return spec


def _batch_first(what: str, tensor: Tensor, axis: int | None) -> Tensor:
    if tensor.layout != torch.strided:
        raise ExportError(f"{what}: a sparse tensor cannot be sent; make it dense, or Input(constant=True)")
    if axis is None:
        return tensor.detach()[None].cpu()
    if not 0 <= axis < tensor.ndim or tensor.shape[axis] == 0:
        raise ExportError(
            f"{what}: expected a batch of one row or more along axis {axis}, got shape {list(tensor.shape)}"
        )
    return tensor.detach().movedim(axis, 0).cpu()


def _shape(what: str, options: Input, example: Tensor) -> Shape:
    row = list(example.shape[1:])
    shape: Shape = list(row if options.shape is None else options.shape)
    if not matches(shape, row):
        raise ExportError(f"{what}: shape {shape} does not fit the example, which is {row} without its batch")
    if any(size == 0 or (isinstance(size, str) and not size[:1].isalpha()) for size in shape):
        raise ExportError(
            f"{what}: expected sizes above 0, -1, or names that begin with a letter, got {shape}"
        )
    return shape


def _max_shape(what: str, options: Input, shape: Shape) -> list[int]:
    if options.max_shape is None:
        if any(map(is_free, shape)) and not options.pad_to:
            raise ExportError(f"{what}: shape {shape} has a free dimension, so it needs max_shape or pad_to")
        return [max(options.pad_to or ()) if is_free(size) else int(size) for size in shape]
    bounds = list(options.max_shape)
    if not matches(shape, bounds):
        raise ExportError(
            f"{what}: max_shape {bounds} may differ from shape {shape} only where that has -1 or a name"
        )
    return bounds


def _check_padding(what: str, options: Input, shape: Shape, example: Tensor) -> None:
    require_choice(f"{what}: pad_side", options.pad_side, ("start", "end"))
    if options.pad is None:
        if options.pad_side or options.pad_to:
            raise ExportError(f"{what}: pad_side and pad_to need pad, the value to pad with")
    elif not example.is_floating_point() and not float(options.pad).is_integer():
        raise ExportError(f"{what}: {dtype_name(example.dtype)} cannot hold pad={options.pad}")
    if options.pad_to is not None:
        sizes = list(options.pad_to)
        if not sizes or sizes != sorted(set(sizes)) or sizes[0] < 1:
            raise ExportError(f"{what}: pad_to must be positive and rising, got {sizes}")
        if sum(map(is_free, shape)) != 1:
            raise ExportError(f"{what}: pad_to needs a shape with one free dimension (-1), got {shape}")


def _check_fill(what: str, spec: InputSpec) -> None:
    options, example = spec.options, spec.example
    require_choice(f"{what}: fill", options.fill, ("step", "normal", "uniform"))
    if options.required and (options.fill or options.init is not None):
        raise ExportError(f"{what}: every request sends a required input, so it takes no fill or init")
    if options.fill is None:
        return
    if options.init is not None or options.per_step or options.pad is not None:
        raise ExportError(f"{what}: the server supplies a fill, so it takes no init, per_step or pad")
    if spec.free:
        raise ExportError(f"{what}: a fill needs a fixed shape, got {spec.shape}")
    if options.fill == "step" and spec.dtype == torch.bool:
        raise ExportError(f"{what}: the position needs a numeric dtype, got bool")
    if options.fill != "step" and options.range is not None:
        raise ExportError(f"{what}: noise takes no range")
    if options.fill != "step" and not example.is_floating_point():
        raise ExportError(f"{what}: noise needs a floating-point dtype, got {dtype_name(example.dtype)}")


def _check_bounds(what: str, spec: InputSpec) -> None:
    options = spec.options
    if options.range is not None and (len(options.range) != 2 or not options.range[0] <= options.range[1]):
        raise ExportError(f"{what}: range must be (lowest, highest), got {options.range}")
    if options.pad_to and any(options.pad_to[-1] > spec.max_shape[axis] for axis in spec.free):
        raise ExportError(f"{what}: pad_to {list(options.pad_to)} goes past max_shape {spec.max_shape}")
    if options.range and options.pad is not None and not spec.in_range(torch.tensor(options.pad)):
        raise ExportError(f"{what}: pad={options.pad} is outside range {options.range}")
    values = {"the example": spec.example}
    if isinstance(spec.init, Tensor):
        values["init"] = spec.init[None]
    elif spec.init == "zeros":
        values["init"] = torch.zeros_like(spec.example)
    for source, value in values.items():
        if not spec.allows(value):
            bounds = f"max_shape {spec.max_shape}" + (f" and range {options.range}" if options.range else "")
            raise ExportError(
                f"{what}: expected {source} within {bounds}, got shape {list(value.shape[1:])} "
                f"with values from {value.min().item()} to {value.max().item()}"
            )


def _init(what: str, spec: InputSpec) -> str | Tensor | None:
    init, row = spec.options.init, spec.example[0]
    if init is None:
        return None
    if isinstance(init, str):
        if not init.startswith("start."):
            require_choice(f"{what}: init", init, ("zeros", "example", "start.NAME"))
        # "zeros" alone would leave the size of a free dimension open.
        if init == "zeros" and spec.free:
            return torch.zeros_like(row)
        return row if init == "example" else init
    with explained(f"{what}: init must be one row of shape {spec.shape}, with no batch axis"):
        value = torch.as_tensor(init, dtype=spec.dtype).detach().cpu()
        whole = value.ndim == row.ndim
        sizes = [value.shape[i] if whole and i in spec.free else size for i, size in enumerate(row.shape)]
        return value.broadcast_to(sizes)


def _common_rows(specs: list[InputSpec]) -> int:
    if len({len(spec.example) for spec in specs}) > 1:
        found = ", ".join(f"`{spec.name}` has {len(spec.example)}" for spec in specs)
        odd = next(spec.name for spec in specs if len(spec.example) != len(specs[0].example))
        raise ExportError(
            f"the examples differ in their number of rows: {found}. If all rows share a tensor, pass "
            f'inputs={{"{odd}": Input(constant=True)}}. If the module takes one sample, pass batched=False. '
            "If a batch axis is not the first, say so with Input(batch_axis=...)"
        )
    return len(specs[0].example) if specs else 1


def _require_same_free_sizes(specs: list[InputSpec]) -> None:
    first: dict[str, tuple[str, int]] = {}
    for spec in specs:
        for axis, label in spec.free.items():
            size = spec.example.shape[axis + 1]
            name, expected = first.setdefault(label, (spec.name, size))
            if size != expected:
                raise ExportError(
                    f"dimension `{label}` is {expected} in `{name}` but {size} in `{spec.name}`"
                )
