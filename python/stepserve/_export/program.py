"""Works out a module's inputs and outputs by running it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from .._options import ExportError, Input, Output
from . import tree
from .arguments import Arguments
from .axes import find_axes, no_axes
from .devices import device_of
from .flat import FlatModule
from .inputs import choose_constants, describe_inputs, describe_noise, describe_state, options_by_tensor
from .outputs import describe_outputs
from .results import Results
from .samples import Batch, program_inputs
from .specs import InputSpec, OutputSpec
from .step import Step
from .trial import try_example

Runner = Callable[..., Sequence[Tensor]]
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
    uses_vmap: bool
    """Whether the saved program batches a module that takes one row."""
    module_axes: dict[str, int | None]
    """Where each output has its rows when the module returns it."""

    @property
    def example_rows(self) -> int:
        return len(self.inputs[0].example)


def describe(
    module: nn.Module,
    example_inputs: object,
    *,
    inputs: Mapping[str, Input],
    outputs: Mapping[str, Output | None],
    output_names: Sequence[str] | None,
    batch_sizes: Sequence[int],
    feed: Mapping[str, str],
    batched: bool = True,
    check: bool = True,
    state: Sequence[str] = (),
    lift_noise: bool = False,
    may_vmap: bool = True,
    is_start: bool = False,
) -> Program:
    arguments = Arguments(module, example_inputs)
    state_options = {key: x for key, x in inputs.items() if any(_overlap(key, path) for path in state)}
    inputs = {key: options for key, options in inputs.items() if key not in state_options}
    arguments.require_tensors([*inputs, *feed])
    inputs = {arguments.resolve(name): options for name, options in inputs.items()}
    feed = {arguments.resolve(name): source for name, source in feed.items()}
    device = device_of(module)
    copies = {name: tensor.detach().to(device, copy=True) for name, tensor in arguments.tensors().items()}
    if shared := [path for path in state if any(_overlap(path, name) for name in copies)]:
        raise ExportError(f"state `{shared[0]}`: forward has an argument of that name; rename one")
    constants = {name: copies.pop(name) for name in choose_constants(list(copies), inputs, feed)}
    positions = [name for name in copies if inputs.get(name, Input()).fill == "step"]
    trial = try_example(
        Step(module, arguments, constants), copies, state, positions, lift_noise, check, is_start
    )

    if output_names is None and isinstance(trial.result, Tensor) and len(set(feed.values())) == 1:
        output_names = list(feed.values())[:1]  # A lone result has no name of its own to get wrong.
    taken = () if is_start else {*copies, *feed, *trial.state}
    results = Results(trial.result, output_names, outputs, taken, constants.values())
    windows = [name for name, source in feed.items() if results.resolve(source) in results.names]
    specs = describe_inputs(arguments, inputs, windows, constants, batched)
    rows, chosen = len(specs[0].example), options_by_tensor(state_options, trial.state)
    axes = no_axes(trial, results)
    has_axes = [spec.has_batch_axis for spec in specs]
    if any(has_axes) and (trial.state or trial.draws or not all(has_axes)):
        given = {name: options.batch_axis for name, options in chosen.items() if options.batch_axis}
        axes = find_axes(trial, specs, results, given)
    specs += [describe_state(name, x, axes.state[name], rows, chosen) for name, x in trial.state.items()]
    specs += [describe_noise(i, draw, axes.draws[i], rows) for i, draw in enumerate(trial.draws)]

    is_by_row = not all(spec.has_batch_axis for spec in specs)
    row_axes = [*axes.results, *axes.state.values()]
    flat = FlatModule(trial.step.with_state(axes.declared), specs, results, row_axes if is_by_row else None)
    fed = {f"{name}_next": Output(send=False, batch_axis=axis) for name, axis in axes.state.items()}
    names = [*results.names, *fed]
    options = fed | {results.resolve(key): value for key, value in outputs.items()}
    if is_by_row:
        options = {
            key: replace(x, batch_axis=0) if isinstance(x, Output) else x for key, x in options.items()
        }

    def run(batch: Batch) -> Sequence[Tensor]:
        with torch.set_grad_enabled(trial.differentiates):
            return [value.detach() for value in flat(*program_inputs(specs, batch, device))]

    output_specs = describe_outputs(run, specs, names, options, batch_sizes)
    module_axes = row_axes if is_by_row else [spec.batch_axis for spec in output_specs]
    return Program(
        flat,
        specs,
        output_specs,
        batch_sizes,
        trial.differentiates,
        is_by_row and may_vmap,
        dict(zip(names, module_axes, strict=True)),
    )


def _overlap(one: str, other: str) -> bool:
    return bool(one and (tree.under(one, [other]) or tree.under(other, [one])))
