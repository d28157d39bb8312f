"""Finds the batch axis of a module's state, noise and results, by running it on another number of rows."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .attributes import attributes, borrowed
from .devices import device_of
from .flat import argument
from .hidden import same
from .noise import Recorder
from .results import Results
from .samples import Batch, program_inputs
from .specs import InputSpec
from .state import StateAttribute, leaves
from .step import Step
from .trial import Trial

_MOST_TRIES = 64


@dataclass(frozen=True)
class Axes:
    """None marks a tensor with no batch axis."""

    state: dict[str, int | None]
    draws: list[int | None]
    results: list[int | None]
    declared: Sequence[StateAttribute]
    """The trial's, with the attributes that note the batch size."""


def no_axes(trial: Trial, results: Results) -> Axes:
    nones: list[int | None] = [None]
    draws, outputs = nones * len(trial.draws), nones * len(results.names)
    return Axes(dict.fromkeys(trial.state), draws, outputs, trial.step.state.declared)


def find_axes(trial: Trial, inputs: Sequence[InputSpec], results: Results, given: Mapping[str, int]) -> Axes:
    """`inputs` are the module's arguments, and `given` the axes of state that the caller has named."""
    step, rows = trial.step, len(inputs[0].example)
    # Unlikely to be another dimension's size, with which it would broadcast.
    other = 7 if rows != 7 else 11
    picks = torch.arange(other) % rows
    batch = {spec.name: spec.example[picks] for spec in inputs}
    choices = [
        [given[name]] if name in given else [*_axes_of_size(value, rows), None]
        for name, value in trial.state.items()
    ]
    tries = [
        dict(zip(trial.state, axes, strict=True))
        for axes in itertools.islice(itertools.product(*choices), _MOST_TRIES)
    ]
    drawn, returned = [draw.value for draw in trial.draws], results.tensors(trial.result)
    example = {spec.name: spec.example for spec in inputs}
    with borrowed(step.module), torch.set_grad_enabled(trial.differentiates):
        state = {name: value.clone() for name, value in trial.state.items()}
        usual = step.call(_arguments(inputs, example, step) | state, Recorder() if drawn else None)[1]
        usual = {name: value.detach().clone() for name, value in usual.items()}
    before = attributes(step.module)
    for axes in tries:
        values = _arguments(inputs, batch, step)
        state = {name: _with_rows(trial.state[name], axis, picks) for name, axis in axes.items()}
        recorder = Recorder()
        with borrowed(step.module), torch.set_grad_enabled(trial.differentiates):
            try:
                result, following = step.call(values | state, recorder if drawn else None)
                draws = [_changed_axis(a, b.value) for a, b in zip(drawn, recorder.draws, strict=True)]
                outputs = [
                    _changed_axis(a, b) for a, b in zip(returned, results.tensors(result), strict=True)
                ]
            except Exception:  # The module cannot take this guess, or any other batch.
                continue
            after = attributes(step.module)
        # A size may equal the batch's by chance, and then a wrong guess may run too. Noise would differ.
        expected = {name: _with_rows(usual[name], axis, picks) for name, axis in axes.items()}
        if all(following[name].shape == x.shape for name, x in expected.items()) and (
            drawn or same(following, expected)
        ):
            counts = [
                path
                for path, value in after.items()
                if type(value) is int
                and value == other
                and type(before.get(path)) is int
                and before[path] == rows
            ]
            return Axes(
                axes, draws, outputs, [_with_counts(each, counts, axes) for each in step.state.declared]
            )
    draws, outputs = (
        [next(iter(_axes_of_size(x, rows)), None) for x in group] for group in (drawn, returned)
    )
    return Axes(tries[0], draws, outputs, step.state.declared)


def _arguments(inputs: Sequence[InputSpec], batch: Batch, step: Step) -> dict[str, Any]:
    tensors = program_inputs(inputs, batch, device_of(step))
    return {spec.name: argument(spec, x) for spec, x in zip(inputs, tensors, strict=True)}


def _axes_of_size(tensor: Tensor, size: int) -> list[int]:
    return [axis for axis, found in enumerate(tensor.shape) if found == size]


def _with_rows(tensor: Tensor, axis: int | None, picks: Tensor) -> Tensor:
    return tensor.clone() if axis is None else tensor.index_select(axis, picks.to(tensor.device))


def _changed_axis(one: Tensor, other: Tensor) -> int | None:
    return next(
        (axis for axis, (a, b) in enumerate(zip(one.shape, other.shape, strict=True)) if a != b), None
    )


def _with_counts(
    attribute: StateAttribute, counts: Sequence[str], axes: Mapping[str, int | None]
) -> StateAttribute:
    axis = axes[next(iter(leaves(attribute.path, attribute.layout)))]
    owner = attribute.path.rpartition(".")[0]
    names = tuple(path.rpartition(".")[2] for path in counts if path.rpartition(".")[0] == owner)
    return attribute if axis is None else replace(attribute, row_counts=names, batch_axis=axis)
