"""Puts tensors into the attributes that hold a module's state, and takes them out after the call."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from .._options import ExportError
from . import tree
from .attributes import attributes, tensors_in
from .errors import listed


@dataclass(frozen=True)
class StateAttribute:
    path: str
    layout: object
    """A value of it: a tensor, or a container of them."""
    is_written_in_place: bool
    row_counts: tuple[str, ...] = ()
    """Attributes beside it that note the batch size. A module may reset its state when that changes."""
    batch_axis: int = 0
    """Of its first tensor, if there are `row_counts`."""


class State(nn.Module):
    def __init__(self, module: nn.Module, declared: Sequence[StateAttribute]) -> None:
        super().__init__()
        self.declared = declared
        self._owners = tuple(locate(module, each.path) for each in declared)
        self.accessors = nn.ModuleDict()
        for index, (each, (owner, name)) in enumerate(zip(declared, self._owners, strict=True)):
            if isinstance(owner, torch.jit.ScriptModule):
                self.accessors[str(index)] = _Accessor(owner, name, each)

    @contextmanager
    def holding(self, values: Mapping[str, Any]) -> Iterator[dict[str, Tensor]]:
        """Yields a dict, which ends up with the state that the block leaves."""
        following: dict[str, Tensor] = {}
        with ExitStack() as stack:
            for index, (each, (owner, name)) in enumerate(zip(self.declared, self._owners, strict=True)):
                value = tree.rebuild(each.layout, each.path, values)
                value = tree.map_tensors(torch.clone, value) if each.is_written_in_place else value
                if str(index) in self.accessors:
                    self.accessors[str(index)](value)
                    continue
                stack.enter_context(replaced(owner, name, value))
                for count in each.row_counts:
                    stack.enter_context(replaced(owner, count, tensors_in(value)[0].shape[each.batch_axis]))
            yield following
            for index, (each, (owner, name)) in enumerate(zip(self.declared, self._owners, strict=True)):
                accessor: Any = self.accessors._modules.get(str(index))
                following |= leaves(each.path, accessor.take() if accessor else getattr(owner, name))


def leaves(path: str, value: object) -> dict[str, Tensor]:
    return {name: leaf for name, leaf in tree.walk(value, path) if isinstance(leaf, Tensor)}


def locate(module: nn.Module, path: str) -> tuple[Any, str]:
    """The object that has the attribute, and its name there."""
    *parents, name = path.split(".")
    try:
        owner = reduce(getattr, parents, module)
    except AttributeError:
        known = [key for key, value in attributes(module).items() if value is None or tensors_in(value)]
        raise ExportError(f"state: the module has no `{path}`; it has {listed(known[:20])}") from None
    return owner, name


@contextmanager
def replaced(owner: Any, name: str, value: object) -> Iterator[None]:
    """Meanwhile a buffer is a plain attribute, or `torch.export` would record a write to the buffer."""
    tables = [vars(owner), *((owner._buffers, owner._parameters) if isinstance(owner, nn.Module) else ())]
    before = [(table, table.pop(name)) for table in tables if name in table]
    vars(owner)[name] = value
    try:
        yield
    finally:
        for table in tables:
            table.pop(name, None)
        for table, old in before:
            table[name] = old


class _Accessor(torch.jit.ScriptModule):
    """A trace records a call into TorchScript, but not what Python sets on a scripted module."""

    def __init__(self, owner: nn.Module, name: str, attribute: StateAttribute) -> None:
        super().__init__()
        self.owner = owner
        counts = [
            f"self.owner.{count} = value.size({attribute.batch_axis})" for count in attribute.row_counts
        ]
        self.define(_method("forward(self, value)", f"self.owner.{name} = value", *counts, "return value"))
        self.define(
            _method(
                "take(self)",
                f"value = self.owner.{name}",
                "assert value is not None",
                f"self.owner.{name} = torch.empty(0)",
                "return value",
            )
        )


def _method(signature: str, *lines: str) -> str:
    return "\n    ".join([f"def {signature}:", *lines]) + "\n"
