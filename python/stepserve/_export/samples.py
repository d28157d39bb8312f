"""Makes batches of any size out of the example, for tracing and checking."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .specs import InputSpec

Batch = dict[str, Tensor]
"""Values by name, on the CPU, each leading with its batch axis."""


@dataclass(frozen=True)
class FreeDimension:
    usual: int
    """The example's size, once padded."""
    other: int
    """A second size, where one is allowed."""
    largest: int


def free_dimensions(specs: Sequence[InputSpec]) -> dict[str, FreeDimension]:
    found = {}
    axes = [(label, spec, axis) for spec in specs for axis, label in spec.free.items()]
    for label in dict.fromkeys(label for label, _, _ in axes):
        sharing = [(spec, axis) for other, spec, axis in axes if other == label]
        bound = min(spec.max_shape[axis] for spec, axis in sharing)
        pad_to = next((spec.options.pad_to for spec, _ in sharing if spec.options.pad_to), None)
        allowed: Sequence[int] = pad_to or range(1, bound + 1)
        spec, axis = sharing[0]
        # Sizes of 0 and 1 are special: they broadcast, and code takes short cuts there.
        wanted = max(spec.example.shape[axis + 1], 2)
        index = next((i for i, size in enumerate(allowed) if size >= wanted), len(allowed) - 1)
        other = allowed[index + 1] if index + 1 < len(allowed) else allowed[index - 1]
        found[label] = FreeDimension(allowed[index], other, allowed[-1])
    return found


def sample(specs: Sequence[InputSpec], rows: int, sizes: Mapping[str, int] | None = None) -> Batch:
    """A batch of `rows`, with free dimensions at their usual size unless `sizes` has another."""
    sizes = {label: free.usual for label, free in free_dimensions(specs).items()} | dict(sizes or {})
    generator = torch.Generator().manual_seed(0)
    batch = {}
    for spec in specs:
        value = _with_rows(spec, rows, generator)
        for axis, label in spec.free.items():
            value = _resized(spec, value, axis + 1, sizes[label])
        batch[spec.name] = value
    return batch


def _with_rows(spec: InputSpec, rows: int, generator: torch.Generator) -> Tensor:
    """Rows beyond the example's are disturbed copies: equal rows would hide a module that mixes them."""
    value = spec.example[torch.arange(rows) % len(spec.example)]
    copies = value[len(spec.example) :]
    if spec.options.fill == "step":
        # From 0, as in the server: the example may stand at the last step of a schedule.
        value.zero_()
        copies[::2] += 1
    elif value.is_floating_point():
        noise = 0.1 * torch.rand(copies.shape, generator=generator)
        # Scaling keeps signs, zeros and NaN, which may all mean something.
        copies.copy_(copies * (1 - noise) if spec.example.any() else noise)
    if spec.options.range is not None:
        copies.copy_(copies.clamp(*spec.options.range))
    return value


def _resized(spec: InputSpec, value: Tensor, axis: int, size: int) -> Tensor:
    length, pad = value.shape[axis], spec.options.pad
    if size <= length or (pad is None and length > 0):
        return value.index_select(axis, torch.arange(size) % max(length, 1))
    padding = value.new_full((*value.shape[:axis], size - length, *value.shape[axis + 1 :]), pad or 0)
    return torch.cat([padding, value] if spec.options.pad_side == "start" else [value, padding], axis)


def program_inputs(specs: Sequence[InputSpec], batch: Batch, device: torch.device) -> tuple[Tensor, ...]:
    """Contiguous, as the server passes them, and copies, since a program may write into its inputs."""
    return tuple(
        batch[spec.name].movedim(0, spec.batch_axis).to(device).clone(memory_format=torch.contiguous_format)
        for spec in specs
    )
