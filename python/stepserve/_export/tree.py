"""Nested arguments and results, and the dotted names of what they hold."""

import copy
import dataclasses
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from torch import Tensor

from .._options import ExportError
from .errors import listed


def is_record(node: object) -> bool:
    """Whether the children of `node` have names, not positions."""
    return isinstance(node, Mapping) or _is_namedtuple(node) or _is_dataclass(node) or _is_graph(node)


def children(node: Any) -> dict[Any, Any] | None:
    """What a container holds, by key, field or position. None for a leaf."""
    if isinstance(node, Mapping):
        return dict(node.items())
    if _is_graph(node):
        return dict(node.to_dict())
    if _is_namedtuple(node):
        return dict(node._asdict())
    if isinstance(node, list | tuple | deque):
        return dict(enumerate(node))
    if _is_dataclass(node):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    return None


def walk(node: object, name: str, whole: Collection[str] = ()) -> Iterator[tuple[str, Any]]:
    """Yields each leaf with its name. A container named in `whole` counts as a leaf."""
    held = children(node)
    if held is None or name in whole:
        yield name, node
    else:
        for key, child in held.items():
            yield from walk(child, _join(name, key), whole)


def rebuild(node: Any, name: str, values: Mapping[str, Any]) -> Any:
    """A copy of `node` in fresh containers, with the parts that `values` names replaced."""
    if name in values:
        return values[name]
    held = children(node)
    if held is None:
        return node
    return refill(node, {key: rebuild(child, _join(name, key), values) for key, child in held.items()})


def refill(node: Any, held: dict[Any, Any]) -> Any:
    """A container of the same type as `node` that holds `held`."""
    if _is_instance(node, "tensordict", "TensorDict"):
        # Its batch size must be that of the new tensors.
        first = next((x for x in held.values() if hasattr(x, "shape")), node)
        return type(node)(held, batch_size=first.shape[: node.batch_dims])
    if isinstance(node, Mapping) or _is_graph(node):
        fresh: Any = copy.copy(node) if hasattr(node, "__setitem__") else {}
        for key, child in held.items():
            fresh[key] = child
        return fresh
    if _is_namedtuple(node):
        return node._replace(**held)
    if isinstance(node, deque):
        return deque(held.values(), node.maxlen)
    if isinstance(node, list | tuple):
        return type(node)(held.values())
    fresh = copy.copy(node)
    for key, child in held.items():
        object.__setattr__(fresh, key, child)  # The dataclass may be frozen.
    return fresh


def tensors(node: object) -> list[Tensor]:
    return [leaf for _, leaf in walk(node, "") if isinstance(leaf, Tensor)]


def map_tensors(function: Callable[[Tensor], Tensor], node: Any) -> Any:
    """A copy of `node` in fresh containers, with `function` applied to each tensor."""
    if isinstance(node, Tensor):
        return function(node)
    held = children(node)
    return node if held is None else refill(node, {k: map_tensors(function, x) for k, x in held.items()})


def under(prefix: str, names: Collection[str]) -> list[str]:
    """The names that `prefix` covers: itself, or all in the container that it names. "" is the root."""
    return [name for name in names if prefix in ("", name) or name.startswith(f"{prefix}.")]


def select(prefix: str, names: Collection[str], where: str, kind: str) -> list[str]:
    """Like `under`, but a name that covers nothing is the caller's mistake."""
    if found := under(prefix, names):
        return found
    raise ExportError(f"{where}: there is no {kind} `{prefix}`; the {kind}s are {listed(names)}")


def _join(name: str, key: object) -> str:
    return f"{name}.{key}" if name else str(key)


def _is_namedtuple(node: object) -> bool:
    return isinstance(node, tuple) and hasattr(node, "_fields")


def _is_dataclass(node: object) -> bool:
    return dataclasses.is_dataclass(node) and not isinstance(node, type)


def _is_graph(node: object) -> bool:
    return _is_instance(node, "torch_geometric.data", "Data")


def _is_instance(node: object, package: str, name: str) -> bool:
    """Without importing the package, which the caller has done if it matters."""
    return isinstance(node, getattr(sys.modules.get(package), name, ()))
