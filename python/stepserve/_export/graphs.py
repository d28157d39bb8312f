"""What the eager module keeps for a backward pass that serving never makes."""

import itertools
import weakref
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import saved_tensors_hooks

from .program import Program
from .samples import program_inputs, sample


@dataclass
class FunctionUse:
    """One custom `torch.autograd.Function`, over one step of the smallest batch."""

    calls: int = 0
    saved_bytes: int = 0
    """Through `save_for_backward`."""
    attribute_bytes: int = 0
    """As attributes of its `ctx`, which even a backward pass does not free."""


def custom_functions(program: Program, device: torch.device) -> dict[str, FunctionUse]:
    """Those that a step calls when every floating-point input needs a gradient, by name."""
    saved: dict[Any, Iterable[object]] = {}
    save_for_backward = BackwardCFunction.save_for_backward

    def begin(context: Any) -> None:
        saved[context] = ()

    def save(context: Any, *tensors: Tensor) -> None:
        saved[context] = tensors
        save_for_backward(context, *tensors)

    # Every call makes a `ctx` of this class, however its `apply` was reached.
    with torch.enable_grad(), patch.multiple(BackwardCFunction, __init__=begin, save_for_backward=save):
        program.flat(*_inputs(program, device, [spec.name for spec in program.inputs]))

    uses: dict[str, FunctionUse] = {}
    for context, tensors in saved.items():
        function = context._forward_cls
        use = uses.setdefault(f"{function.__module__}.{function.__qualname__}", FunctionUse())
        use.calls += 1
        use.saved_bytes += _bytes(tensors, _weights(program))
        use.attribute_bytes += _bytes(vars(context).values(), _weights(program))
    return uses


def naive_growth(program: Program, device: torch.device) -> int:
    """The bytes that one step leaves in the graph of its fed-back outputs, if nothing detaches them."""
    saved: list[weakref.ref[Tensor]] = []
    contexts: weakref.WeakSet[Any] = weakref.WeakSet()

    def pack(tensor: Tensor) -> Tensor:
        # Only the graph holds the alias, so it lives exactly as long as the graph's need for it.
        alias = tensor.detach()
        saved.append(weakref.ref(alias))
        return alias

    feeds = {spec.name: spec.feed for spec in program.inputs if spec.feed}
    with (
        torch.enable_grad(),
        saved_tensors_hooks(pack, lambda tensor: tensor),
        patch.object(BackwardCFunction, "__init__", lambda context: contexts.add(context)),
    ):
        inputs = _inputs(program, device, feeds)
        names = [spec.name for spec in program.outputs]
        fed = [x for name, x in zip(names, program.flat(*inputs), strict=True) if name in feeds.values()]
    # A loop passes the same tensor at every step for an input that is not fed back.
    held = [x for spec, x in zip(program.inputs, inputs, strict=True) if spec.name not in feeds]
    attributes = [value for context in contexts for value in vars(context).values()]
    growth = _bytes([*(alias() for alias in saved), *attributes], [*_weights(program), *held])
    return growth if any(x.requires_grad for x in fed) else 0


def _inputs(program: Program, device: torch.device, with_graph: Collection[str]) -> list[Tensor]:
    values = program_inputs(program.inputs, sample(program.inputs, program.batch_sizes[0]), device)
    # Clones, like earlier steps' outputs: autograd forbids writing into a leaf.
    return [
        x.requires_grad_().clone() if spec.name in with_graph and x.is_floating_point() else x
        for spec, x in zip(program.inputs, values, strict=True)
    ]


def _weights(program: Program) -> list[Tensor]:
    return list(itertools.chain(program.flat.parameters(), program.flat.buffers()))


def _bytes(values: Iterable[object], leaving_out: Iterable[Tensor]) -> int:
    """Each storage counts once, however many views there are of it."""

    def storages(values: Iterable[object]) -> dict[int, int]:
        dense = (x for x in values if isinstance(x, Tensor) and x.layout == torch.strided)
        return {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in dense}

    known = storages(leaving_out)
    return sum(size for address, size in storages(values).items() if address not in known)
