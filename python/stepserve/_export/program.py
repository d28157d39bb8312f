"""Works out a module's inputs and outputs by running it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from .._options import Input, Output
from .arguments import Arguments
from .devices import device_of
from .errors import explained
from .flat import FlatModule
from .inputs import describe_inputs
from .outputs import describe_outputs
from .results import Results
from .samples import Batch, program_inputs
from .specs import InputSpec, OutputSpec

Runner = Callable[..., Sequence[torch.Tensor]]
"""A program as the server calls it, saved or not."""


@dataclass
class Program:
    flat: FlatModule
    inputs: list[InputSpec]
    outputs: list[OutputSpec]
    batch_sizes: Sequence[int]
    """Every number of rows that the server may pass, rising."""
    differentiates: bool
    """Whether the module calls `autograd.grad`."""


def describe(
    module: nn.Module,
    example_inputs: object,
    *,
    inputs: Mapping[str, Input],
    outputs: Mapping[str, Output | None],
    output_names: Sequence[str] | None,
    feed: Mapping[str, str],
    batch_sizes: Sequence[int],
    is_start: bool = False,
) -> Program:
    arguments = Arguments(module, example_inputs)
    arguments.require_tensors([*inputs, *feed])
    inputs = {arguments.resolve(name): options for name, options in inputs.items()}
    feed = {arguments.resolve(name): source for name, source in feed.items()}
    device = device_of(module)
    copies = {name: tensor.detach().to(device, copy=True) for name, tensor in arguments.tensors().items()}
    with explained("forward failed on example_inputs"), torch.enable_grad(), _GradWatcher() as watcher:
        result = arguments.call(module, copies)
    differentiates = watcher.seen or _scripted_grad(module)

    if output_names is None and isinstance(result, torch.Tensor) and len(set(feed.values())) == 1:
        output_names = list(feed.values())[:1]  # A lone result has no name of its own to get wrong.
    results = Results(result, output_names, outputs, taken=() if is_start else {*copies, *feed})
    windows = [name for name, source in feed.items() if results.resolve(source) in results.names]
    input_specs = describe_inputs(arguments, inputs, windows)
    flat = FlatModule(module, arguments, input_specs, results)

    def run(batch: Batch) -> Sequence[torch.Tensor]:
        with torch.set_grad_enabled(differentiates):
            return [value.detach() for value in flat(*program_inputs(input_specs, batch, device))]

    output_specs = describe_outputs(run, input_specs, results, outputs, batch_sizes)
    return Program(flat, input_specs, output_specs, batch_sizes, differentiates)


class _GradWatcher(TorchFunctionMode):
    seen = False

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        self.seen |= func is torch.autograd.grad
        return func(*args, **(kwargs or {}))


def _scripted_grad(module: nn.Module) -> bool:
    """TorchScript runs outside Python, where the watcher cannot see it."""
    return any(
        "aten::grad(" in str(part.inlined_graph)
        for part in module.modules()
        if isinstance(part, torch.jit.ScriptModule) and hasattr(part, "inlined_graph")
    )
