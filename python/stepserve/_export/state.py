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
        within: dict[nn.Module, dict[int, tuple[str, StateAttribute]]] = {}
        for index, each in enumerate(declared):
            if found := _outermost_scripted(module, each.path):
                within.setdefault(found[0], {})[index] = (found[1], each)
        self._scripted = list(within)
        self.accessors = nn.ModuleList(_accessor(root, held) for root, held in within.items())
        self._accessor_of = {
            i: x for x, held in zip(self.accessors, within.values(), strict=True) for i in held
        }

    @contextmanager
    def holding(self, values: Mapping[str, Any]) -> Iterator[dict[str, Tensor]]:
        """Yields a dict, which ends up with the state that the block leaves."""
        following: dict[str, Tensor] = {}
        with ExitStack() as stack:
            for index, (each, (owner, name)) in enumerate(zip(self.declared, self._owners, strict=True)):
                value = tree.rebuild(each.layout, each.path, values)
                value = tree.map_tensors(torch.clone, value) if each.is_written_in_place else value
                if index in self._accessor_of:
                    getattr(self._accessor_of[index], f"give{index}")(value)
                    continue
                stack.enter_context(replaced(owner, name, value))
                for count in each.row_counts:
                    stack.enter_context(replaced(owner, count, tensors_in(value)[0].shape[each.batch_axis]))
            yield following
            for index, (each, (owner, name)) in enumerate(zip(self.declared, self._owners, strict=True)):
                take = getattr(self._accessor_of.get(index), f"take{index}", None)
                following |= leaves(each.path, take() if take else getattr(owner, name))

    @contextmanager
    def traceable_within(self, root: nn.Module) -> Iterator[None]:
        """A trace fails on a scripted module with two parents. Meanwhile its accessor is the only one."""
        with ExitStack() as stack:
            for parent in [part for part in root.modules() if not isinstance(part, torch.jit.ScriptModule)]:
                for name, child in list(parent.named_children()):
                    if child in self._scripted:
                        parent._modules[name] = _StandIn(child)
                        stack.callback(parent._modules.__setitem__, name, child)
            yield


class _StandIn(nn.Module):
    """Acts as a module that is not its child."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.forward = module.__call__
        self._module = [module]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module[0], name) if "_module" in vars(self) else super().__getattr__(name)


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


def _outermost_scripted(module: nn.Module, path: str) -> tuple[nn.Module, str] | None:
    """The first scripted module along `path`, and the rest of the path."""
    parts = path.split(".")
    for depth in range(len(parts)):
        if isinstance(found := reduce(getattr, parts[:depth], module), torch.jit.ScriptModule):
            return found, ".".join(parts[depth:])
    return None


def _accessor(root: nn.Module, held: Mapping[int, tuple[str, StateAttribute]]) -> nn.Module:
    """A trace records a call into TorchScript, but not what Python sets on a scripted module."""
    methods = []
    for index, (path, attribute) in held.items():
        target = "self.root" + "".join(f"[{x}]" if x.isdigit() else f".{x}" for x in path.split("."))
        owner = target.rpartition(".")[0]
        counts = [f"{owner}.{name} = value.size({attribute.batch_axis})" for name in attribute.row_counts]
        methods.append(_method(f"give{index}(self, value)", f"{target} = value", *counts, "return value"))
        # The saved program must not hold on to a batch.
        take = [f"value = {target}", "assert value is not None", f"{target} = torch.empty(0)", "return value"]
        methods.append(_method(f"take{index}(self)", *take))

    # A class for each, since instances would share their methods.
    class Accessor(torch.jit.ScriptModule):
        def __init__(self) -> None:
            super().__init__()
            self.root = root
            for method in methods:
                self.define(method)

    return Accessor()


def _method(signature: str, *lines: str) -> str:
    return "\n    ".join([f"def {signature}:", *lines]) + "\n"
