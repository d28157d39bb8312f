"""Reads a module's attributes, and puts them back after `forward` has changed them."""

import inspect
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from . import tree

_PYTORCHS_OWN = {*vars(nn.Module()), "_flat_weights", "_flat_weight_refs"}


def own_attributes(part: nn.Module) -> dict[str, Any]:
    """The attributes and buffers of one module, without its parameters and children."""
    if isinstance(part, torch.jit.ScriptModule):
        found = torch._C._jit_debug_module_iterators(part._c)  # type: ignore[attr-defined]
        others = dict(found["named_parameters"] + found["named_children"])
        return {name: value for name, value in found["named_attributes"] if name not in others}
    return {name: value for name, value in vars(part).items() if name not in _PYTORCHS_OWN} | part._buffers


def attributes(module: nn.Module) -> dict[str, Any]:
    """Those of all its parts, and of the plain objects that they hold, by dotted path."""
    found = {
        f"{prefix}.{name}".lstrip("."): value
        for prefix, part in module.named_modules()
        for name, value in own_attributes(part).items()
    }
    helpers = [(path, vars(value)) for path, value in found.items() if is_plain_object(value)]
    return found | {f"{path}.{name}": value for path, held in helpers for name, value in held.items()}


def is_plain_object(value: object) -> bool:
    """Such as a scheduler or a cache."""
    is_code = inspect.isclass(value) or inspect.ismodule(value) or inspect.isroutine(value)
    is_other = is_code or isinstance(value, nn.Module | Tensor) or tree.children(value) is not None
    return not is_other and type(getattr(value, "__dict__", None)) is dict


def tensors_in(value: object) -> list[Tensor]:
    return [leaf for _, leaf in tree.walk(value, "") if isinstance(leaf, Tensor)]


@contextmanager
def borrowed(module: nn.Module) -> Iterator[None]:
    """Undoes whatever is stored on `module`, or written into its buffers and attributes.

    A deep copy would be simpler, but doubles the weights and fails on modules that hold a lock or a graph.
    """
    scripted = [part for part in module.modules() if isinstance(part, torch.jit.ScriptModule)]
    slots = [(part, own_attributes(part)) for part in scripted]
    plain = [part for part in module.modules() if not isinstance(part, torch.jit.ScriptModule)]
    values = list(attributes(module).values())
    tables: list[Any] = [x for part in plain for x in (vars(part), part._buffers, part._parameters)]
    tables += [part._modules for part in plain]
    tables += [value for value in values if type(value) in (list, dict, deque)]
    tables += [vars(x) for part in plain for x in own_attributes(part).values() if is_plain_object(x)]
    contents = [(table, table.copy()) for table in tables]
    held = [x for x in tensors_in(values) if x.layout == torch.strided and not isinstance(x, nn.Parameter)]
    copies = [(tensor, tensor.detach().clone()) for tensor in held if not tensor.is_meta]
    try:
        yield
    finally:
        for table, entries in contents:
            # One that is as it was may be in use on another thread.
            if _identities(table) != _identities(entries):
                table.clear()
                (table.update if isinstance(table, dict) else table.extend)(entries)
        for part, entries in slots:
            for name, value in entries.items():
                if isinstance(value, Tensor | int | float | list | tuple | dict | None):
                    part._c.setattr(name, value)
        for tensor, value in copies:
            if tensor.shape != value.shape:
                tensor.data = value
            elif not torch.equal(tensor, value):
                tensor.data.copy_(value)


def _identities(table: Any) -> list[int]:
    return [id(x) for x in ([*table, *table.values()] if isinstance(table, dict) else table)]
