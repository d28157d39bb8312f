"""The module as the server calls it: tensors in, a tuple of tensors out."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from . import tree
from .arguments import Arguments
from .results import Results
from .specs import InputSpec


class FlatModule(nn.Module):
    def __init__(
        self, module: nn.Module, arguments: Arguments, inputs: Sequence[InputSpec], results: Results
    ) -> None:
        super().__init__()
        self.module = module
        self.arguments = arguments
        self.inputs = inputs
        self.results = results

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        values = {spec.name: _argument(spec, x) for spec, x in zip(self.inputs, tensors, strict=True)}
        return self.results.tensors(self.arguments.call(self.module, values))

    def around(self, module: nn.Module) -> "FlatModule":
        """The same interface on a copy of the module."""
        return FlatModule(module, self.arguments, self.inputs, self.results)


def _argument(spec: InputSpec, tensor: Tensor) -> Any:
    if spec.stacked_from is None:
        return tensor
    # Contiguous, as they were in the caller's own loop: the module may call `view`.
    entries = (entry.movedim(0, spec.options.batch_axis).contiguous() for entry in tensor.unbind(1))
    return tree.refill(spec.stacked_from, dict(enumerate(entries)))
