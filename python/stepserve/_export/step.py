"""One call of the module as a pure function of named tensors: its arguments, its state and its noise."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from .arguments import Arguments
from .noise import Lifted, Source
from .state import State, StateAttribute


class Step(nn.Module):
    def __init__(
        self,
        module: nn.Module,
        arguments: Arguments,
        constants: Mapping[str, Tensor],
        state: Sequence[StateAttribute] = (),
    ) -> None:
        super().__init__()
        self.module = module
        self.arguments = arguments
        self.state = State(module, state)
        self._constant_names = list(constants)
        for index, tensor in enumerate(constants.values()):
            self.register_buffer(f"constant{index}", tensor)

    @property
    def constants(self) -> dict[str, Tensor]:
        return {name: getattr(self, f"constant{index}") for index, name in enumerate(self._constant_names)}

    def call(self, values: Mapping[str, Any], noise: Source | None) -> tuple[Any, dict[str, Tensor]]:
        """Returns the result and the next state. With no source of noise, the module draws its own."""
        with self.state.holding(values) as following, nullcontext() if noise is None else Lifted(noise):
            result = self.arguments.call(self.module, {**values, **self.constants})
        return result, following

    def around(self, module: nn.Module, device: torch.device) -> "Step":
        """The same call on a copy of the module."""
        constants = {name: tensor.to(device) for name, tensor in self.constants.items()}
        return Step(module, self.arguments, constants, self.state.declared)

    def with_state(self, state: Sequence[StateAttribute]) -> "Step":
        return Step(self.module, self.arguments, self.constants, state)
