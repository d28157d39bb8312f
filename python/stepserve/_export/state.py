"""Puts tensors into the attributes that hold a module's state, and takes them out after the call."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from . import tree
from .attributes import child, locate, replaced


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
                    stack.enter_context(replaced(owner, count, tree.tensors(value)[0].shape[each.batch_axis]))
            yield following
            for index, (each, (owner, name)) in enumerate(zip(self.declared, self._owners, strict=True)):
                take = getattr(self._accessor_of.get(index), f"take{index}", None)
                following |= leaves(each.path, take() if take else as_tensors(child(owner, name)))

    @contextmanager
    def traceable_within(self, root: nn.Module) -> Iterator[None]:
        """A trace fails on a scripted module with two parents. Meanwhile its accessor is the only one."""
        with ExitStack() as stack:
            for parent in [part for part in root.modules() if not isinstance(part, torch.jit.ScriptModule)]:
                for name, part in list(parent.named_children()):
                    if part in self._scripted:
                        parent._modules[name] = _StandIn(part)
                        stack.callback(parent._modules.__setitem__, name, part)
            yield


class _StandIn(nn.Module):
    """Acts as a module that is not its child."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.forward = module.__call__
        self._module = [module]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module[0], name) if "_module" in vars(self) else super().__getattr__(name)


def as_tensors(value: Any) -> Any:
    """Python's numbers in it become tensors that lose nothing."""
    numbers = {name: x for name, x in tree.walk(value, "") if isinstance(x, int | float)}
    return tree.rebuild(value, "", {name: torch.tensor(x, dtype=type(x)) for name, x in numbers.items()})  # type: ignore[arg-type]


def leaves(path: str, value: object) -> dict[str, Tensor]:
    return {name: leaf for name, leaf in tree.walk(value, path) if isinstance(leaf, Tensor)}


def _outermost_scripted(module: nn.Module, path: str) -> tuple[nn.Module, str] | None:
    """The first scripted module along `path`, and the rest of the path."""
    parts = path.split(".")
    for depth in range(len(parts)):
        if isinstance(found := reduce(child, parts[:depth], module), torch.jit.ScriptModule):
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
