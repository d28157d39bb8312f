"""Finds, reads and replaces a module's attributes, and puts them back after `forward` has changed them."""

import inspect
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import reduce
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

_PYTORCHS_OWN = {*vars(nn.Module()), "_flat_weights", "_flat_weight_refs"}
_MOST_DEPTH = 5
# Copying every weight would double a model's memory, and a parameter that holds state is small.
_LARGEST_COPIED_PARAMETER = 1 << 16


def attributes(module: nn.Module) -> dict[str, Any]:
    """Those of all its parts and of the plain objects that they hold, parameters too, by dotted path."""
    found = {}
    for prefix, part in module.named_modules():
        for name, value in _own_attributes(part).items():
            path = f"{prefix}.{name}".lstrip(".")
            found[path] = value
            for inner, held in contents(value, path):
                if is_plain_object(held):
                    found |= {f"{inner}.{key}": x for key, x in vars(held).items()}
    return found


def contents(value: Any, path: str = "", into_objects: bool = True) -> Iterator[tuple[str, Any]]:
    """`value` and all within it, each object once. Modules are not entered."""
    pending, seen = deque([(path, value, 0)]), set()
    while pending:
        path, value, depth = pending.popleft()
        if isinstance(value, int | float | str | None):
            yield path, value
        elif id(value) not in seen:
            seen.add(id(value))
            yield path, value
            if isinstance(value, dict):
                held: Any = value.items()
            elif isinstance(value, list | tuple | deque):
                held = enumerate(value)
            else:
                held = vars(value).items() if into_objects and is_plain_object(value) else ()
            if depth < _MOST_DEPTH:
                pending.extend((f"{path}.{key}", child, depth + 1) for key, child in held)


def is_plain_object(value: object) -> bool:
    """Such as a scheduler or a cache. Python's and PyTorch's own, such as a logger, are not the model's."""
    package = type(value).__module__.partition(".")[0]
    if package in sys.stdlib_module_names or package == "torch":
        return isinstance(value, SimpleNamespace | Namespace)
    is_other = inspect.isclass(value) or isinstance(value, nn.Module | Tensor | dict)
    return not is_other and type(getattr(value, "__dict__", None)) is dict


def is_dense(value: object) -> bool:
    return (
        isinstance(value, Tensor) and value.layout == torch.strided and not (value.is_nested or value.is_meta)
    )


def is_sparse(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout != torch.strided


def child(owner: Any, key: str) -> Any:
    """An attribute or an item."""
    if isinstance(owner, Mapping | list | tuple | deque) and not hasattr(owner, key):
        return owner[_index(owner, key)]
    return getattr(owner, key)


def locate(module: nn.Module, path: str) -> tuple[Any, str]:
    """The object that has the attribute, and its name there."""
    *parents, name = path.split(".")
    return reduce(child, parents, module), name


@contextmanager
def replaced(owner: Any, name: str, value: object) -> Iterator[None]:
    """Meanwhile a buffer is a plain attribute, or `torch.export` would record a write to the buffer."""
    if isinstance(owner, dict | list | torch.jit.ScriptModule):
        put = owner._c.setattr if isinstance(owner, torch.jit.ScriptModule) else owner.__setitem__
        key, old = _index(owner, name), child(owner, name)
        put(key, value)
        try:
            yield
        finally:
            put(key, old)
        return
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


@contextmanager
def borrowed(module: nn.Module) -> Iterator[None]:
    """Undoes whatever is stored on `module`, or written into its buffers and attributes.

    A deep copy would be simpler, but doubles the weights and fails on modules that hold a lock or a graph.
    """
    parts = {part: _own_attributes(part) for part in module.modules()}
    scripted = {part: own for part, own in parts.items() if isinstance(part, torch.jit.ScriptModule)}
    plain = [part for part in parts if part not in scripted]
    values = [value for _, value in contents([x for own in parts.values() for x in own.values()])][1:]
    tables: list[Any] = [
        x for part in plain for x in (vars(part), part._buffers, part._parameters, part._modules)
    ]
    tables += [value for value in values if isinstance(value, list | dict | deque)]
    tables += [vars(value) for value in values if is_plain_object(value)]
    entries = [(table, dict(table) if isinstance(table, dict) else list(table)) for table in tables]
    copies = [
        (x, x.detach().clone())
        for x in values
        if is_dense(x) and not (isinstance(x, nn.Parameter) and x.numel() > _LARGEST_COPIED_PARAMETER)
    ]
    try:
        yield
    finally:
        for table, held in entries:
            # One that is as it was may be in use on another thread.
            if _identities(table) != _identities(held):
                table.clear()
                (table.update if isinstance(table, dict) else table.extend)(held)
        for part, own in scripted.items():
            for name, value in own.items():
                if isinstance(value, Tensor | int | float | list | tuple | dict | None):
                    part._c.setattr(name, value)
        for tensor, value in copies:
            if (tensor.shape, tensor.dtype) != (value.shape, value.dtype):
                tensor.data = value
            elif not (
                torch.equal(tensor, value)
                or ((tensor == value) | (tensor != tensor) & (value != value)).all()
            ):
                tensor.data.copy_(value)


def _own_attributes(part: nn.Module) -> dict[str, Any]:
    if isinstance(part, torch.jit.ScriptModule):
        found = torch._C._jit_debug_module_iterators(part._c)  # type: ignore[attr-defined]
        children = dict(found["named_children"])
        return {name: value for name, value in found["named_attributes"] if name not in children}
    own = {name: value for name, value in vars(part).items() if name not in _PYTORCHS_OWN}
    own |= part._buffers | part._parameters
    return {name: value for name, value in own.items() if not nn.parameter.is_lazy(value)}


def _index(owner: Any, key: str) -> Any:
    return int(key) if key.isdigit() and not (isinstance(owner, Mapping) and key in owner) else key


def _identities(table: Any) -> list[int]:
    return [id(x) for x in ([*table, *table.values()] if isinstance(table, dict) else table)]
