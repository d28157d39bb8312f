"""The module as the server calls it: tensors in, a tuple of tensors out."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from . import tree
from .noise import Draw, Player
from .results import Results
from .specs import InputSpec
from .step import Step


class FlatModule(nn.Module):
    """Returns the module's outputs, and then its next state.

    If the module takes a tensor with no batch axis, it is called for one row at a time. `row_axes` then has
    the batch axis of each tensor that it returns, or None for one without.
    """

    def __init__(
        self,
        step: Step,
        inputs: Sequence[InputSpec],
        results: Results,
        row_axes: Sequence[int | None] | None,
    ) -> None:
        super().__init__()
        self.step = step
        self.inputs = inputs
        self.results = results
        self.row_axes = row_axes

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        if self.row_axes is None:
            return self.run_whole(tensors)
        unbound = (x.unbind(spec.batch_axis) for spec, x in zip(self.inputs, tensors, strict=True))
        rows = [self.run_row(*row) for row in zip(*unbound, strict=True)]
        return tuple(torch.stack(values) for values in zip(*rows, strict=True))

    def run_row(self, *row: Tensor) -> tuple[Tensor, ...]:
        """Takes and returns tensors with no batch axis."""
        batch = [x.unsqueeze(spec.batch_axis).contiguous() for spec, x in zip(self.inputs, row, strict=True)]
        values = zip(self.run_whole(batch), self.row_axes or (), strict=True)
        return tuple(value if axis is None else value.select(axis, 0) for value, axis in values)

    def around(self, module: nn.Module, device: torch.device) -> "FlatModule":
        """The same interface on a copy of the module."""
        return FlatModule(self.step.around(module, device), self.inputs, self.results, self.row_axes)

    def run_whole(self, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """One call of the module, which gets the first row of any input that it takes with no batch axis."""
        pairs = list(zip(self.inputs, tensors, strict=True))
        values = {spec.name: argument(spec, x) for spec, x in pairs if spec.noise is None}
        draws = [Draw(spec.noise, argument(spec, x)) for spec, x in pairs if spec.noise is not None]
        result, state = self.step.call(values, Player(draws) if draws else None)
        return (*self.results.tensors(result), *state.values())


def argument(spec: InputSpec, tensor: Tensor) -> Any:
    """What the module takes for a program's input."""
    if spec.stacked_from is None:
        return tensor if spec.has_batch_axis else tensor[0]
    entries = (
        x.movedim(0, spec.options.batch_axis) if spec.has_batch_axis else x[0] for x in tensor.unbind(1)
    )
    # Contiguous, as they were in the caller's own loop: the module may call `view`.
    return tree.refill(spec.stacked_from, {index: x.contiguous() for index, x in enumerate(entries)})
